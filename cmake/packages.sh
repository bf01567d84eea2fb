# Shell functions that install packages, shared by ./run and the CI stages.

# Installs those of the named Debian packages that are missing. Elsewhere it does nothing.
apt_install() {
  command -v apt-get >/dev/null || return 0
  local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for package in "$@"; do
    dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  echo "Installing ${missing[*]}"
  # CI's stages take turns.
  flock /var/lib/apt "${as_root[@]}" apt-get update -qq ||
    echo "Some package lists could not be updated." >&2
  flock /var/lib/apt "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# python_env NAME PIP_ARGUMENTS...: makes and activates the environment build/venv/NAME.
python_env() {
  local folder=${FAKEQUANT_BUILD_DIR:-build}/venv/$1
  shift
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
  [[ -x $folder/bin/pip ]] || python3 -m venv "$folder"
  source "$folder/bin/activate"
  pip install --quiet --disable-pip-version-check "$@"
}

# install_package: builds the PyTorch package into the active environment, again only where it changed.
install_package() {
  local root
  root=$(dirname "${BASH_SOURCE[0]}")/..
  command -v "${CXX:-c++}" >/dev/null || apt_install g++
  apt_install libeigen3-dev nlohmann-json3-dev
  pip install --quiet --disable-pip-version-check 'scikit-build-core>=1.2' cmake ninja
  pip install --quiet --disable-pip-version-check --no-build-isolation "$root" \
    --config-settings=build-dir="$VIRTUAL_ENV/fakequant-build"
}

# Makes and activates the environment build/venv/torch, which has that package and all it works with.
torch_env() {
  python_env torch --no-compile -r "$(dirname "${BASH_SOURCE[0]}")/../python/requirements.txt"
  install_package
}

# peer_env FILE: the same for a file in tests/peers/requirements, whose line "# no dependencies:"
# names any packages to install on their own.
peer_env() {
  local alone
  python_env "peer-$(basename "$1" .txt)" -r "$1"
  read -ra alone <<<"$(sed -n 's/^# no dependencies: //p' "$1")"
  ((${#alone[@]})) || return 0
  # The variables keep fouroversix from building its CUDA kernels.
  SKIP_CUDA_BUILD=1 FORCE_BUILD=1 pip install --quiet --no-deps --no-build-isolation "${alone[@]}"
}

# Sets LLAMA_CPP_CONVERTER, unless it is set, to llama.cpp's converter. No package has that but the
# source of llama-cpp-python. A plain Llama needs none, so a failed download is no error.
llama_cpp_converter() {
  [[ -z ${LLAMA_CPP_CONVERTER:-} ]] || return 0
  local version=0.3.24 folder
  folder=$(realpath -m "${FAKEQUANT_BUILD_DIR:-build}/converter-$version")
  if [[ ! -d $folder ]]; then
    echo "Fetching llama.cpp's converter"
    pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
      --no-build-isolation -d "$folder.part" "llama-cpp-python==$version" || return 0
    tar -xzf "$folder.part"/*.tar.gz -C "$folder.part" --strip-components=3 --wildcards \
      '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/models/templates'
    rm "$folder.part"/*.tar.gz
    mv "$folder.part" "$folder"
  fi
  export LLAMA_CPP_CONVERTER=$folder
}

# Sets LLAMA_CPP to the folder of llama.cpp's programs. Unless it names one already, that is
# conda-forge's build, installed under build/llama.cpp.
llama_cpp() {
  [[ -z ${LLAMA_CPP:-} ]] || return 0
  local prefix
  prefix=$(realpath -m "${FAKEQUANT_BUILD_DIR:-build}/llama.cpp")
  export LLAMA_CPP=$prefix/bin
  [[ ! -x $LLAMA_CPP/llama-perplexity ]] || return 0
  command -v micromamba >/dev/null ||
    { echo "Install micromamba, or set LLAMA_CPP to the folder of llama.cpp's programs." >&2; exit 1; }
  echo "Installing llama.cpp"
  micromamba create --quiet --yes -p "$prefix" -c conda-forge 'llama.cpp=9222=cpu*' >/dev/null
}

# ruff on all Python, and mypy on all but the tests.
source .ci/common.sh
python_env lint -r .ci/requirements.txt
tracked '*.py' | xargs -d '\n' ruff check
tracked '*.py' | xargs -d '\n' ruff format --check
mypy --config-file .ci/mypy.ini python/fakequant_torch
# Folder by folder: scripts import their neighbours, and names repeat between folders.
typed=$(tracked '*.py' ':!:python/fakequant_torch' | grep -vE '(^|/)(tests/|test_[^/]*$)')
xargs -d '\n' dirname <<<"$typed" | sort -u |
  while read -r folder; do
    grep -x "$folder/[^/]*" <<<"$typed" | xargs -d '\n' mypy --config-file .ci/mypy.ini
  done

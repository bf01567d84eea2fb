# A folder under include/fakequant includes only the layers below it, and the core only Eigen.
source .ci/common.sh
cd include/fakequant
layers=(core scheme simd formulas kernels ops cuda observers algorithms quantizers integer model
  functional io deploy compat)
status=0

# forbid REASON PATTERN PATHS...
forbid() {
  if grep -rnE "^\s*#\s*include\s*[<\"]($2)" "${@:3}" | sed "s|^|$1: |"; then status=1; fi
}

for folder in */; do
  [[ " ${layers[*]} " == *" ${folder%/} "* ]] || { echo "Not a layer: $folder"; status=1; }
done
for i in "${!layers[@]}"; do
  layer=${layers[i]}
  [[ -d $layer ]] || continue
  for above in "${layers[@]:i+1}" fakequant.hpp model.hpp; do
    # A preset is of no use without the layers.
    [[ $layer/$above != deploy/model.hpp ]] || continue
    forbid "Includes a higher layer" "(fakequant|\.\.)/$above" "$layer"
  done
  [[ $layer == simd ]] || forbid "Intrinsics outside simd" '\w*intrin\.h|arm_neon\.h' "$layer"
  [[ $layer == io ]] || forbid "JSON outside io" 'nlohmann/' "$layer"
done
forbid "Needs more than Eigen" 'fakequant/(io|cuda)/' fakequant.hpp model.hpp
exit $status

# The whole Fashion-MNIST example, its export, and ONNX Runtime on the result.
source .ci/common.sh
mkdir -p build
./run deploy | tee build/deploy.log

if grep -qw avx2 /proc/cpuinfo; then grep -F 'fakequant runs on avx2' build/deploy.log; fi

# Within half a point of PyTorch's 88.0% in float, and of its best 88.1% with LSQ at 2 bits.
awk '$1 == "float" && NF == 2 { in_float = $2 }
     $1 == 2 && NF == 6 { lsq = $4; on_codes = $6 }
     END { exit !(in_float >= 87.5 && lsq >= 87.6 && on_codes >= 87.6) }' build/deploy.log ||
  { echo "The accuracy is below its target." >&2; exit 1; }

# The Fashion-MNIST examples, their exports, and the real runtimes on the results.
source .ci/common.sh
mkdir -p build
./run deploy | tee build/deploy.log

if grep -qw avx2 /proc/cpuinfo; then grep -E 'fakequant runs on avx(2|512)' build/deploy.log; fi

# Within half a point of PyTorch's 88.0% in float, and of its best 88.1% with LSQ at 2 bits.
awk '$1 == "float" && NF == 2 { in_float = $2 }
     $1 == 2 && NF == 6 { lsq = $4; on_codes = $6 }
     END { exit !(in_float >= 87.5 && lsq >= 87.6 && on_codes >= 87.6) }' build/deploy.log ||
  { echo "The accuracy is below its target." >&2; exit 1; }

# A short form of the conv net. It fails if a logit code differs on any runtime.
short=(--images 2560 --float-epochs 2 --qat-epochs 1 --test-images 2000)
./run conv "${short[@]}" --runtime tflite-micro,litert-reference,xnnpack,onnxruntime | tee build/conv.log
./run conv "${short[@]}" --runtime xnnpack --bits 4 | tee -a build/conv.log
# Chance is 10%.
awk '/logit codes differ/ && $6 + 0 > 50 { learned++ } END { exit learned != 5 }' build/conv.log

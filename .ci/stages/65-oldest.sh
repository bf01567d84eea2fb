# A part of the package's tests, on the oldest versions of PyTorch and transformers that it declares.
source .ci/common.sh
cd python/tests
FAKEQUANT_SEQUENCES=1 ../../run oldest -q \
  "$PWD"/test_{calibration,defaults,exports,modules,ordinary,prepare,rules,schemes,sequences,stored}.py

# Programs written against the release still work, and what it stored still loads.
source .ci/common.sh
CXX=g++ tests/release/run

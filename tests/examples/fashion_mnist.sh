#!/usr/bin/env bash
# fashion_mnist.sh PROGRAM DATA: a short training run on unpacked files, then files that are wrong.
set -euo pipefail
program=$1
data=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The 10,000 test images stand in for the training set: plain, and under an archiver's name.
mkdir good
cp "$data"/t10k-*.gz good
gzip -dc good/t10k-images-idx3-ubyte.gz >good/train-images.idx3-ubyte
gzip -dc good/t10k-labels-idx1-ubyte.gz >good/train-labels-idx1-ubyte

"$program" --data good --bits 4 --float-epochs 1 --qat-epochs 1 --export out/models | tee report
test -s out/models/model_4.safetensors
# Chance is 10%. Integer sums differ from float ones only in their rounding.
awk '$1 == 4 && NF == 6 { good = $3 > 70 && $4 > 70 && $5 > 70 && ($4 - $6) ^ 2 < 0.01 }
     END { exit !good }' report

# refused MESSAGE FILE: with FILE replaced by standard input, the program stops with MESSAGE.
refused() {
  rm -rf bad && cp -r good bad && rm -f "bad/$2" && cat >"bad/$2"
  if "$program" --data bad 2>error || ! grep -F "$2 $1" error; then
    echo "expected '$2 $1', got '$(cat error)'"
    return 1
  fi
}

labels=train-labels-idx1-ubyte
packed=t10k-labels-idx1-ubyte.gz
refused "is cut short" $labels </dev/null
head -c 5000 good/$labels | refused "is cut short" $labels
head -c $(($(wc -c <good/$packed) - 4)) good/$packed | refused "is cut short" $packed
echo "<html>Not Found</html>" | refused "does not start like" $packed
cat good/$labels good/$labels | refused "holds more data" $labels
printf '\0\0\10\1\377\377\377\377' | refused "announces 4294967295 items" $labels
printf '\0\0\10\1\0\0\0\1\0' | refused "holds 1 labels for 10000 images" $labels
{ head -c 10007 good/$labels && printf '\12'; } | refused "holds the label 10" $labels
printf '\0\0\10\3\0\0\0\1\0\0\0\40\0\0\0\40' | refused "holds 32x32 images" train-images.idx3-ubyte

if "$program" --data nowhere 2>error; then exit 1; fi
grep -F "found no train-images-idx3-ubyte[.gz] in nowhere" error

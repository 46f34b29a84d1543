#!/usr/bin/env bash
# Run the tests on Windows Python: under-wine.sh DIRECTORY [PYTEST OPTIONS]
# It needs Wine and micromamba, and sets Python up in DIRECTORY the first time.
set -euo pipefail
home=$(realpath -m "$1")
shift
export WINEPREFIX=$home/wine WINEDEBUG=-all
export WINEDLLOVERRIDES=ucrtbase=n,b # Wine's own C library lacks functions that NumPy needs

# Later versions of Python ask Windows about the machine in a way that Wine does not know.
if [ ! -e "$home/ready" ]; then
  micromamba create --yes --quiet --prefix "$home/python" --platform win-64 --channel conda-forge python=3.11
  "${PYTHON:-python3}" -m pip install --quiet --target "$home/python/Lib/site-packages" --upgrade \
    --platform win_amd64 --python-version 3.11 --only-binary=:all: \
    numpy click tqdm colorama threadpoolctl pillow scipy pi-heif matplotlib onnx openpyxl pyarrow pandas scikit-learn pytest pytest-xdist
  winecfg -v win10
  touch "$home/ready"
fi
wine "$home/python/python.exe" -m pytest --quiet -p no:cacheprovider "$@" </dev/null 2>&1 | cat

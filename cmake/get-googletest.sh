#!/bin/sh
# Usage: get-googletest.sh FOLDER
# If the system lacks GoogleTest, unpacks Debian's or Ubuntu's packages of it into FOLDER/usr.
set -eu
folder=$1

if echo '#include <gmock/gmock.h>' | ${CXX:-c++} -std=c++20 -I "$folder/usr/include" -E -x c++ - \
  >/dev/null 2>&1; then
  exit 0
fi

mkdir -p "$folder"
cd "$folder"
download() { apt-get download libgtest-dev libgmock-dev; }
if command -v apt-get >/dev/null && { download || { apt-get update && download; }; }; then
  for package in ./*.deb; do dpkg --extract "$package" .; done
else
  echo "The C++ tests need GoogleTest and GoogleMock. Install them and try again:" \
    "apt install libgtest-dev libgmock-dev, or dnf install gtest-devel gmock-devel." >&2
  exit 1
fi

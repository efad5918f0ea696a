#!/usr/bin/env bash
# Stresses the thread pool from several callers at once, under ThreadSanitizer.
set -euo pipefail
cd "$(dirname "$0")/.."
program=.cache/threads_stress
mkdir -p .cache

"${CXX:-g++}" -std=c++17 -O1 -g -fsanitize=thread -pthread -Iqpool/_native \
    tests/native/threads_stress.cpp qpool/_native/threads.cpp -o "$program"
# ThreadSanitizer cannot map its shadow memory under some kernels' address randomization.
TSAN_OPTIONS=halt_on_error=1 setarch -R "$program"

# shellcheck shell=sh
# The frame of a script in scripts/workloads, which defines `prepare`, `train` and `measure` and then calls `dispatch`.
#
#   NAME prepare DIR     makes DIR/plain, and where possible DIR/relocs (for BOLT) and DIR/old-* (an earlier version)
#   NAME train BINARY    runs the training input and prints a checksum
#   NAME measure BINARY  runs another input and prints a checksum
#   NAME glance BINARY   runs almost nothing, in the workloads that define it
root=$(cd "$(dirname "$0")/../.." && pwd)
. "$root/scripts/lib/setup.sh"
inputs=$root/scripts/workloads/inputs

dispatch() {
    case "${1:-} $#" in
        "prepare 2") mkdir -p "$2" && cd "$2" && prepare ;;
        "train 2" | "measure 2" | "glance 2")
            scratch=$(mktemp -d)
            trap 'rm -rf "$scratch"' EXIT
            "$1" "$(realpath "$2")" ;;
        *) echo "usage: $0 prepare DIR | train BINARY | measure BINARY" >&2; exit 2 ;;
    esac
}

# Compiles one of the inputs with a command that takes clang's -cc1 arguments.
run_clang() { # INPUT COMMAND...
    input=$1
    shift
    "$@" -triple x86_64-pc-linux-gnu -emit-obj -O2 -std=c++17 -fgnuc-version=4.2.1 -w \
        -fcxx-exceptions -fexceptions -vectorize-loops -vectorize-slp \
        -disable-llvm-verifier -discard-value-names -disable-free \
        -internal-isystem /usr/include/c++/12 -internal-isystem /usr/include/x86_64-linux-gnu/c++/12 \
        -internal-isystem /usr/lib/llvm-22/lib/clang/22/include \
        -internal-externc-isystem /usr/include/x86_64-linux-gnu -internal-externc-isystem /usr/include \
        "$inputs/$input" -o "$scratch/out.o"
    cksum <"$scratch/out.o"
}

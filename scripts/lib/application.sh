# shellcheck shell=sh
# The frame of a script in scripts/workloads for a whole application. The script sets `kind` to `installed`, `folder` or
# `wheel`, defines `prepare`, `train` and `measure`, and calls `dispatch_application`. `train` and `measure` get
# the root and print a checksum. A wheel also has `own_tests`, which gets an interpreter.
#
#   NAME prepare DIR              makes DIR/plain, or puts a wheel in that folder
#   NAME optimize DIR [OPTION...] makes DIR/fast in one command, and checks it on another input
#   NAME compare DIR [OPTION...]  times both on that other input
#
# The tool is $RELAYOUT, or else a fresh release build. No installed file is changed.
# shellcheck source=scripts/lib/workload.sh
. "$(dirname "$0")/../lib/workload.sh"
script=$root/scripts/workloads/${0##*/}

# Prepares a wheel, and an environment to test it in.
download_wheel() { # REQUIREMENT TEST_TOOL...
    need python3-venv
    /usr/bin/python3 -m venv environment
    environment/bin/pip download --quiet --no-deps --only-binary :all: --dest plain "$1"
    shift
    [ $# = 0 ] || environment/bin/pip install --quiet "$@"
}

optimize() {
    case ${kind:?} in
        installed)
            relayout optimize --all -o fast "$@" -- "$script" train /
            plain=$("$script" measure /) fast=$(relayout run fast -- "$script" measure /) ;;
        folder)
            relayout optimize plain -o fast "$@" -- "$script" train {}
            plain=$("$script" measure plain) fast=$("$script" measure fast) ;;
        wheel)
            mkdir -p fast
            wheel=$(basename plain/*.whl)
            relayout optimize "plain/$wheel" -o "fast/$wheel" "$@" -- "$script" train {}
            for build in plain fast; do
                environment/bin/pip install --quiet --no-deps --no-compile --upgrade --target "$build/site" "$build/$wheel"
            done
            PYTHONPATH=$PWD/fast/site own_tests environment/bin/python
            plain=$("$script" measure plain/site) fast=$("$script" measure fast/site) ;;
    esac
    [ -n "$plain" ] && [ "$plain" = "$fast" ] && return
    echo "$0: the result prints \`$fast', and the original \`$plain'" >&2
    exit 1
}

compare() {
    case $kind in
        installed) relayout compare --overlay fast "$@" -- "$script" measure / ;;
        folder) relayout compare plain fast "$@" -- "$script" measure {} ;;
        wheel) relayout compare plain/*.whl fast/*.whl "$@" -- "$script" measure {} ;;
    esac
}

dispatch_application() {
    case "${1:-} $#" in
        "prepare 2" | "train 2" | "measure 2") dispatch "$@" ;;
        "optimize "[2-9] | "compare "[2-9])
            verb=$1
            cd "$2"
            shift 2
            "$verb" "$@" ;;
        *) echo "usage: $0 prepare DIR | optimize DIR [OPTION...] | compare DIR [OPTION...]" >&2; exit 2 ;;
    esac
}

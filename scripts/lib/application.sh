# shellcheck shell=sh
# The frame of a script in scripts/workloads for a whole application. The script sets `kind` to `installed`, `folder`,
# `in-place` or `wheel`, defines `prepare`, `train` and `measure`, and calls `dispatch_application`. `train` and `measure`
# get the root and print a checksum. A wheel also has `own_tests`, which gets an interpreter.
#
#   NAME prepare DIR              makes DIR/plain, or puts a wheel in that folder
#   NAME optimize DIR [OPTION...] makes DIR/fast in one command
#   NAME check DIR                installs and tests a wheel, and requires the same checksum of both on another input
#   NAME compare DIR [OPTION...]  times both on that other input
#   NAME run BUILD train|measure  runs one input with DIR/plain or DIR/fast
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
        installed) relayout optimize --all -o fast "$@" -- "$script" train / ;;
        folder) relayout optimize plain -o fast "$@" -- "$script" train {} ;;
        # The files are replaced by name, so those of `plain` stay.
        in-place) rm -rf fast && cp -al plain fast && relayout optimize fast -o fast "$@" -- "$script" train {} ;;
        wheel)
            mkdir -p fast
            relayout optimize plain/*.whl -o "fast/$(basename plain/*.whl)" "$@" -- "$script" train {} ;;
    esac
}

run_build() { # BUILD INPUT
    case "$kind ${1##*/}" in
        "installed plain") "$script" "$2" / ;;
        "installed fast") relayout run "$1" -- "$script" "$2" / ;;
        "wheel "*) "$script" "$2" "$1/site" ;;
        *) "$script" "$2" "$1" ;;
    esac
}

check() {
    if [ "$kind" = wheel ]; then
        for build in plain fast; do
            environment/bin/pip install --quiet --no-deps --upgrade --target "$build/site" "$build"/*.whl
        done
        PYTHONPATH=$PWD/fast/site own_tests environment/bin/python
    fi
    plain=$(run_build plain measure)
    fast=$(run_build fast measure)
    [ -n "$plain" ] && [ "$plain" = "$fast" ] && return
    echo "$0: the result prints \`$fast', and the original \`$plain'" >&2
    exit 1
}

compare() {
    case $kind in
        installed) relayout compare --overlay fast "$@" -- "$script" measure / ;;
        wheel) relayout compare plain/*.whl fast/*.whl "$@" -- "$script" measure {} ;;
        *) relayout compare plain fast "$@" -- "$script" measure {} ;;
    esac
}

dispatch_application() {
    case "${1:-} $#" in
        "prepare 2" | "train 2" | "measure 2") dispatch "$@" ;;
        "run 3") run_build "$2" "$3" ;;
        "optimize "[2-9] | "check 2" | "compare "[2-9])
            verb=$1
            cd "$2"
            shift 2
            "$verb" "$@" ;;
        *) echo "usage: $0 prepare|check DIR | optimize|compare DIR [OPTION...] | run BUILD train|measure" >&2; exit 2 ;;
    esac
}

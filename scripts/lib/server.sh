# shellcheck shell=sh
# The frame of a script in scripts/workloads that takes a server from its Debian package. The script sets `package`,
# `tools`, `serve`, `ready` and `metric`, defines `configure`, `train` and `measure`, and calls `dispatch`.
#
#   NAME prepare DIR              downloads DIR/plain.deb
#   NAME optimize DIR [OPTION...] makes DIR/fast.deb in one command
#   NAME check DIR                has dpkg unpack that in DIR/root, and checks its sums
#   NAME compare DIR [OPTION...]  holds that root against the original, on another load and by the client's own figure
#
# The tool is $RELAYOUT, or else a fresh release build. No service is installed or started.
root=$(cd "$(dirname "$0")/../.." && pwd)
. "$root/scripts/lib/setup.sh"
script=$root/scripts/workloads/${0##*/}

# The server and its load run in a fresh folder, which workers of another user can enter.
enter_scratch() {
    # shellcheck disable=SC2086 # a list of words
    need ${tools:?}
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    chmod go+x "$scratch"
    cd "$scratch" && configure
}

# Neither package has a script that runs before it is configured, and that step is left out.
unpack() { # PACKAGE ROOT
    rm -rf "$2"
    mkdir -p "$2/var/lib/dpkg/updates" "$2/var/lib/dpkg/info"
    PATH=$PATH:/usr/sbin:/sbin dpkg --root="$2" --log=/dev/null --force-not-root --no-triggers --unpack "$1" >&2
    (cd "$2" && md5sum --check --quiet var/lib/dpkg/info/*.md5sums)
}

dispatch() {
    case "${1:-} $#" in
        "load 2") "$2" ;;
        "prepare 2")
            mkdir -p "$2" && cd "$2" && apt-get download -qq "${package:?}" && mv "$package"_*.deb plain.deb ;;
        "optimize "[2-9])
            dir=$(realpath "$2")
            shift 2
            enter_scratch
            relayout optimize "$dir/plain.deb" -o "$dir/fast.deb" --serve "${serve:?}" --ready "${ready:?}" "$@" \
                -- "$script" load train ;;
        "check 2") unpack "$2/fast.deb" "$(realpath "$2")/root" ;;
        "compare "[2-9])
            dir=$(realpath "$2")
            shift 2
            enter_scratch
            relayout compare "$dir/plain.deb" "$dir/root" --serve "$serve" --ready "$ready" --metric "${metric:?}" "$@" \
                -- "$script" load measure ;;
        *) echo "usage: $0 prepare|check DIR | optimize|compare DIR [OPTION...]" >&2; exit 2 ;;
    esac
}

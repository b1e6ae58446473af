# shellcheck shell=sh
# Installs what the scripts need on Debian 12. Set `root` to the top of the repository before loading this.
set -eu
: "${root:?}"

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs the Debian packages that are missing.
need() {
    missing=
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing" >&2
    as_root apt-get update -qq
    # shellcheck disable=SC2086 # a list of words
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null
}

# Keeps a Rust toolchain that is new enough. Debian's `-web` packages follow current releases; its plain ones do not.
need_rust() {
    need ca-certificates gcc libc6-dev
    PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2)
    dpkg --compare-versions "${found:-0}" ge "$wanted" && return
    need rustc-web cargo-web rustfmt-web rust-web-clippy
    PATH=/usr/bin:$PATH
}

# Puts the programs in scripts/requirements.txt on the PATH.
need_python_tools() {
    tools=$root/target/python-tools
    if ! cmp -s "$root/scripts/requirements.txt" "$tools/installed"; then
        need python3-venv
        python3 -m venv "$tools"
        "$tools/bin/pip" install --quiet --disable-pip-version-check -r "$root/scripts/requirements.txt"
        cp "$root/scripts/requirements.txt" "$tools/installed"
    fi
    PATH=$tools/bin:$PATH
}

# Runs $RELAYOUT, or else a fresh release build.
relayout() {
    [ -n "${RELAYOUT:-}" ] || (cd "$root" && need_rust && cargo build --locked --release)
    "${RELAYOUT:-$root/target/release/relayout}" "$@"
}

# shellcheck shell=sh
# Sets up a private PostgreSQL installation around a given server binary.
# shellcheck source=scripts/lib/workload.sh
. "$(dirname "$0")/../lib/workload.sh"
bin=/usr/lib/postgresql/15/bin

# The server refuses to run as root.
unprivileged() {
    if [ "$(id -u)" = 0 ]; then setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; else "$@"; fi
}

prepare() {
    need postgresql-15
    cp $bin/postgres plain
}

# Leaves the server at .$bin/postgres and an empty cluster at data, in the current folder.
install_server() { # BINARY
    cd "$scratch"
    chmod a+rx .
    # The server finds its shared files relative to its own path.
    mkdir -p ".$bin" usr/share
    cp "$1" ".$bin/postgres"
    ln -s /usr/lib/postgresql/15/lib usr/lib/postgresql/15/
    ln -s /usr/share/postgresql usr/share/

    # Making a cluster takes longer than a run, so one is kept.
    cluster=$root/target/postgres-cluster
    if [ ! -d "$cluster" ]; then
        mkdir -p data "$root/target"
        chown "$(unprivileged id -u)" data
        unprivileged $bin/initdb --no-sync --no-locale --auth-local=trust --auth-host=reject -U owner -D data >/dev/null
        mv data "$cluster"
    fi
    cp -a "$cluster" data
}

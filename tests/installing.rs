//! What `scripts/package` makes can be installed. A static build of relayout takes minutes, so a small program that
//! repeats its arguments is packed in its place.

#[macro_use]
mod common;

use std::fs;
use std::path::Path;

use common::*;

const STAND_IN: &str = r#"#include <stdio.h>
    #include <string.h>
    int main(int count, char **words) {
        if (count == 2 && !strcmp(words[1], "--version")) return !puts("relayout 1.2.3-rc.1");
        for (int index = 1; index < count; index++) printf("[%s]", words[index]);
    }"#;

#[test]
fn the_executable_the_debian_package_and_the_wheel_install_and_repeat() {
    let dir = Scratch::new();
    fs::write(dir.join("tool.c"), STAND_IN).unwrap();
    let script = r#"cc tool.c -o dynamic; cc -static tool.c -o static
        if "$0" --executable dynamic -o refused 2> said; then exit 1; fi
        grep -q 'is not static' said
        "$0" --executable static -o first > /dev/null
        sleep 1; (umask 077; "$0" --executable static -o second > /dev/null)
        diff -r first second
        first/relayout-1.2.3-rc.1-*-linux bare

        mkdir -p root/var/lib/dpkg/{updates,info}; touch root/var/lib/dpkg/status
        dpkg --root root --force-not-root --force-bad-path --log /dev/null -i first/*.deb > /dev/null
        test -z "$(dpkg --root root --verify relayout)"
        root/usr/bin/cargo-relayout deb
        cat root/usr/share/man/man1/relayout.1

        python3 -m venv venv
        venv/bin/pip install -q --disable-pip-version-check --no-index --find-links first relayout==1.2.3rc1
        for file in first/*.licences.txt root/usr/share/doc/relayout/copyright $(find venv -name NOTICES); do
            grep -q 'GNU LESSER GENERAL PUBLIC LICENSE' $file; grep -q '^For .*gimli' $file; echo -n '[licence]'
        done
        venv/bin/relayout wheel
        venv/bin/cargo-relayout relayout train 'two words'"#;
    let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/package");
    let printed = command!["bash", "-euc", script, package].current_dir(&*dir).ok();
    assert_eq!(printed, "[bare][deb][man][licence][licence][licence][wheel][cargo][train][two words]");
}

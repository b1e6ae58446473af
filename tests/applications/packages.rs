//! Trees that are archives. Other tools make them, and judge the results.

use std::fs;

use crate::common::*;
use crate::site::*;

#[test]
fn a_tar_archive_keeps_its_order_and_headers() {
    let it = Site::new();
    it.sh(&format!(
        "ln app/libexec/helper app/libexec/twin; mkfifo app/share/pipe; echo >app/share/{}",
        "n".repeat(150)
    ));
    it.relayout("optimize app -o folder --save-profile saved").args(TRAINING).ok();
    for (suffix, format) in [("tar", "gnu"), ("tar.gz", "pax"), ("tar.xz", "gnu"), ("tar.zst", "pax")] {
        it.sh(&format!(
            "(cd app; find . | sort -r) >order
            tar -caf app.{suffix} --format={format} --owner=seven:7 --group=eight:8 -C app --no-recursion -T order"
        ));
        assert_eq!(with_status(&it.train(&format!("app.{suffix}"), &format!("new.{suffix}")), "optimized", ""), BUSY);
        let headers = |name| it.sh(&format!("tar --full-time -tvf {name}.{suffix} | awk '{{ $3 = 0; print }}'"));
        assert_eq!(headers("new"), headers("app"));
        it.relayout(&format!("optimize app.{suffix} -o again.{suffix} -p saved --threads 1")).ok();
        it.sh(&format!("cmp new.{suffix} again.{suffix}; rm -rf new; mkdir new; tar -xof new.{suffix} -C new"));
        assert_eq!(it.differing("new", "folder"), [""; 0]);
    }
    it.assert_works("new");
    it.relayout("optimize app.tar.gz -o other.tar.zst -p saved").ok();
    it.sh("zstd -qt other.tar.zst; gzip -t new.tar.gz; xz -t new.tar.xz");
    it.relayout("verify app.tar.gz other.tar.zst").ok();
}

#[test]
fn a_debian_package_gets_true_sums_and_size() {
    let it = Site::new();
    let size = "find opt -type f -printf '%s\\n' | awk '{ sum += int(($1 + 1023) / 1024) } END { print sum }'";
    it.sh(&format!(
        "mkdir -p root/DEBIAN root/opt; cp -a app root/opt; cd root; find opt -type f | xargs md5sum >DEBIAN/md5sums
        printf 'Package: app\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\nInstalled-Size: %s\\nDescription: x\\n' \\
            $({size}) >DEBIAN/control"
    ));
    for compression in ["xz", "gzip", "zstd", "none"] {
        it.sh(&format!("dpkg-deb --root-owner-group -Z{compression} -b root app.deb"));
        it.relayout("optimize app.deb -o new.deb -- {}/opt/app/bin/app 100000").ok();
        assert_eq!(it.sh("ar t new.deb"), it.sh("ar t app.deb"));
        it.sh("rm -rf new; dpkg-deb -R new.deb new; cd new; md5sum -c DEBIAN/md5sums");
        assert_eq!(it.sh("dpkg-deb -f new.deb Installed-Size"), it.sh(&format!("cd new; {size}")));
    }
    it.assert_works("new/opt/app");
    it.relayout("verify app.deb new.deb").ok();
    it.sh("cp root/DEBIAN/md5sums new/DEBIAN; dpkg-deb -b new stale.deb");
    it.assert_fails(&mut it.relayout("verify app.deb stale.deb"), "md5sums does not follow");

    it.sh("echo signature >_gpgorigin; ar q app.deb _gpgorigin");
    let outcome = it.relayout("optimize app.deb -o app.deb -- {}/opt/app/bin/app 100000").outcome();
    assert!(outcome.stderr.contains("signature was left out"), "{outcome}");
    it.sh("cmp app.deb new.deb");
}

const WHEELS: &str = r#"
import base64, csv, hashlib, io, pathlib, sys, zipfile
def row(name, data):
    return [name, "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("="), str(len(data))]
record = "app-1.dist-info/RECORD"
if sys.argv[1] == "make":
    with zipfile.ZipFile("app.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        paths = [path for path in sorted(pathlib.Path("app").rglob("*"), reverse=True) if path.is_file()]
        rows = io.StringIO()
        csv.writer(rows).writerows([row(str(path), path.read_bytes()) for path in paths] + [[record, "", ""]])
        wheel.writestr(record, rows.getvalue())
        for path in paths:
            wheel.write(path)
else:
    old, new = zipfile.ZipFile("app.whl"), zipfile.ZipFile("new.whl")
    headers = lambda wheel: [(it.filename, it.date_time, it.external_attr, it.compress_type) for it in wheel.infolist()]
    assert headers(old) == headers(new)
    rows = list(csv.reader(io.StringIO(new.read(record).decode())))
    assert rows == [row(name, new.read(name)) for name in new.namelist()[1:]] + [[record, "", ""]]
    new.extractall("new")
"#;

#[test]
fn a_wheel_gets_a_true_record() {
    let it = Site::new();
    it.sh("mv app/lib/libcore.so.1.0 app/lib/libcore.so.1");
    let python = |verb| command!["python3", "-c", WHEELS, verb].current_dir(&*it.dir).ok();
    python("make");
    for output in ["new.whl", "again.whl"] {
        it.relayout(&format!("optimize app.whl -o {output} -- {{}}/app/bin/app 100000")).ok();
    }
    python("check");
    it.sh("cmp new.whl again.whl; cd new/app; chmod -R +x .; cd lib; mv libcore.so.1 libcore.so.1.0; ln -s *.0 libcore.so.1");
    it.assert_works("new/app");
    it.relayout("verify app.whl new.whl").ok();

    let name = "app-1-py3-none-any.whl";
    it.sh(&format!("cp app.whl {name}"));
    let job = |output| it.relayout(&format!("optimize {name} -o {output} -- {{}}/app/bin/app 100000"));
    assert!(job("short.whl").outcome().stderr.contains("pip will not install short.whl"));
    job("fast/").ok();
    it.assert_fails(&mut it.relayout(&format!("optimize {name} -o none/ -- {{}}/missing")), "cannot run {}/missing");
    it.sh(&format!("cmp new.whl fast/{name}; test ! -e none"));
    it.assert_fails(it.relayout("optimize app.whl -o new.tar").args(TRAINING), "a wheel, not a tar archive");
}

const STRAYS: &str = r#"
import io, os, tarfile, zipfile
def entry(name, kind=tarfile.REGTYPE, target="", size=0):
    it = tarfile.TarInfo(name)
    it.type, it.linkname, it.size = kind, target, size
    return it.tobuf()
outside = os.path.abspath("outside")
for name, entries in {
    "up": [entry("a/../../../../outside/file")],
    "absolute": [entry(outside + "/file")],
    "through-link": [entry("link", tarfile.SYMTYPE, outside), entry("link/file")],
    "below-link": [entry("link", tarfile.SYMTYPE, ".."), entry("link/new/file")],
    "hard-link": [entry("link", tarfile.LNKTYPE, outside + "/kept")],
    "over-link": [entry("link", tarfile.SYMTYPE, outside + "/kept"), entry("link")],
    "huge": [entry("zeros", size=1 << 32)],
}.items():
    open(name + ".tar", "wb").write(b"".join(entries) + bytes(1024))
for name, path in {"up.whl": "../../../outside/file", "plain.whl": "file"}.items():
    with zipfile.ZipFile(name, "w") as wheel:
        wheel.writestr(path, "")
"#;

#[test]
fn entries_outside_the_tree_or_beyond_the_limit_are_refused() {
    let it = Site::new();
    it.sh("mkdir outside; echo kept >outside/kept; echo text >text.deb; gzip <text.deb >text.tar.gz");
    command!["python3", "-c", STRAYS].current_dir(&*it.dir).ok();
    let strays = ["up.tar", "absolute.tar", "through-link.tar", "below-link.tar", "hard-link.tar", "up.whl"];
    let others = [
        ("over-link.tar", "holds no program"),
        ("huge.tar", "more than the limit"),
        ("plain.whl", "no wheel"),
        ("text.deb", "cannot read text.deb"),
        ("text.tar.gz", "no tar archive"),
    ];
    for (input, words) in strays.map(|input| (input, "outside the tree")).into_iter().chain(others) {
        it.assert_fails(it.relayout(&format!("optimize {input} -o new")).args(TRAINING), words);
    }
    assert_eq!(it.sh("ls outside; cat outside/kept; test ! -e new"), "kept\nkept\n");
}

#[test]
fn damaged_archives_are_an_error_or_give_a_proven_result() {
    let it = Site::new();
    it.sh("mkdir -p app/DEBIAN app/a.dist-info; rm app/plugins/* app/lib/* app/bin/*; touch app/a.dist-info/RECORD
        printf 'Package: app\\nVersion: 1\\nArchitecture: all\\n' >app/DEBIAN/control; dpkg-deb -Zgzip -b app a.deb
        tar -cf a.tar -C app .; tar -cJf a.tar.xz -C app .; cd app; python3 -m zipfile -c ../a.whl *");
    let mut random = fastrand::Rng::with_seed(1);
    for suffix in ["deb", "tar", "tar.xz", "whl"] {
        let whole = fs::read(it.dir.join(format!("a.{suffix}"))).unwrap();
        for round in 0..10 {
            let (mut bytes, at) = (whole.clone(), random.usize(..whole.len()));
            if round % 3 == 0 {
                bytes.truncate(at)
            } else {
                bytes[at] ^= random.u8(1..)
            }
            fs::write(it.dir.join(format!("bad.{suffix}")), bytes).unwrap();
            let outcome = it.relayout(&format!("optimize bad.{suffix} -o new.{suffix} --assume-hot")).outcome();
            match outcome.status.code() {
                Some(0) => _ = it.relayout(&format!("verify bad.{suffix} new.{suffix}")).ok(),
                status => assert_eq!(status, Some(1), "{suffix}, round {round}: {outcome}"),
            }
        }
    }
    it.assert_tidy();
}

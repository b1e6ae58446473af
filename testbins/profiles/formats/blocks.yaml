---
header:
  profile-version: 1
  binary-name:     prog
  profile-flags:   [ lbr ]
  profile-events:  ''
  dfs-order:       false
  hash-func:       xxh3
functions:
  - name:            'it''s/1(*2)'
    fid:             7
    hash:            0x1E65C75134F5EA9C
    exec:            4
    extern:          1
    nblocks:         3
    blocks:
      - bid:             0
        insns:           8
        hash:            0xAE00A1499F070000
        exec:            4
        calls:           [ { off: 0x8, fid: 9, cnt: 4 }, { off: 0x1B, fid: 24, 
                             disc: 1, cnt: 1 } ]
        succ:            [ { bid: 2, cnt: 3 }, { bid: 1, cnt: 1 } ]
        probes:          [ { blk: [ 1, 2 ] }, {  } ]
      - bid:             2
        insns:           1
        hash:            0x6716F5F3AF003B
    inline_tree:     [ { g: 1 } ]
  - name:            callee
    fid:             9
    hash:            0x1
    exec:            4
    nblocks:         1
pseudo_probe_desc:
  gs:              [ 0x1, 0x2 ]
  nested:
    - deeper: "a: b"
...

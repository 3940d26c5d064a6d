"""tx.planner.read_csv, and the `torch-ext plan` command."""

import os
import pty
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from naive_packing import assert_valid

import torch_ext as tx
from torch_ext._cli import main
from torch_ext._planner import command, csv_reader
from torch_ext.planner import Buffer, plan, read_csv

CLEAN = "id,lower,upper,size\na,0,3,2048\né,2,9,4\n"
BUFFERS = [Buffer("a", 0, 3, 2048), Buffer("é", 2, 9, 4)]
# Each buffer wastes a byte, which no bound of the search can see.
ENDLESS = "id,lower,upper,size,alignment\n" + "".join(f"b{k},0,1,{2 * k + 1},2\n" for k in range(40))
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(content):
        (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return "in.csv"

    return save


SPELLINGS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "semicolons": CLEAN.replace(",", ";"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "letter case": "ID,Lower,UPPER,Size\na,0,3,2048\né,2,9,4\n",
    "blank rows": "\n,,,\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": 'The "big model; size, in bytes\n\n' + CLEAN,
    "empty columns": ",id,lower,upper,size,,\n,a,0,3,2048,,\n,é,2,9,4\n",
    "order and a note": 'size,note,upper,lower,id\n2048,"x,\ny",3,0,a\n4,,9,2,é\n',
    "other names": "Buffer ID,begin,upper,size\na,0,3,2048\né,2,9,4\n",
    "inclusive end": "buffer,start,End,size\na,0,2,2048\né,2,8,4\n",
    "formatted numbers": 'id,lower,upper,size\n"a",0.0,3.00,"2,048"\né,+2,09,4\n',
    "european numbers": "id;lower;upper;size\na;0;3,0;2 048\né;2;9;4\n",
    "exponents": "id,lower,upper,size\na,0E+00,3e0,2.048E+03\né,2,9,4\n",
    "empty options": "id,lower,upper,size,alignment,offset,hint,gaps\na,0,3,2048,,,,\né,2,9,4,1,,-1\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_reads_like_the_clean_file(saved, spelling):
    assert read_csv(saved(SPELLINGS[spelling])) == BUFFERS


@pytest.mark.parametrize(("column", "shift"), [("upper", 0), ("end", 1)])
def test_optional_columns(saved, column, shift):
    text = f"id,lower,{column},size,alignment,offset,gaps\n007,-4,20,{2**40},8,16,-3--1 5-7@2:6\n"
    gaps = ((-3, -1 + shift), (5, 7 + shift, 2, 6))
    assert read_csv(saved(text)) == [Buffer("007", -4, 20 + shift, 2**40, 8, 16, gaps)]


def test_hints_are_followed_only_where_they_do_no_harm(saved):
    def offsets(hints, capacity=None):
        text = "id,lower,upper,size,hint\n" + "a,0,2,8,{}\nb,0,2,4,{}\n".format(*hints)
        return tuple(plan(read_csv(saved(text)), capacity).offsets.values())

    assert offsets([-1, -1]) == (0, 8)
    assert offsets([4, 0]) == (4, 0)
    assert offsets([50, 20], capacity=100) == (50, 20)
    assert offsets([50, 20]) == offsets([0, 0]) == offsets([2**63 - 1, 0]) == (0, 8)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,0,x,4", r"line 4, column 3 \(upper\): 'x' is not a whole number"),
        ("b,0,3", r"line 4, column 4 \(size\): is empty"),
        (",0,3,4", r"column 1 \(id\): is empty"),
        ("a,0,3,4", r"column 1 \(id\): 'a' is also the id on line 3"),
        ("b,5,3,4", r"column 3 \(upper\): ends the lifetime \[5, 3\) before it starts"),
        ("b,0,3,-4", r"column 4 \(size\): must be at least 0"),
        ("b,0,3,4.5", "'4.5' is not a whole number"),
        ("b,0,3,1_0", "'1_0' is not a whole number"),
        ("b,0,3,1.000", "may be a fraction or thousands"),
        ("b,0,3,4.97E+11", "may have lost digits"),
        (f"b,0,3,{2**63}", r"column 4 \(size\): does not fit 64 bits"),
        ("b,0,3," + "9" * 5000, "fits 64 bits"),
        ("b,1,2,5\nTotal,1,5,9", "line 5, column 1 .*looks like a row of sums"),
        ("b,0,3,4,0", r"column 5 \(alignment\): must be at least 1"),
        ("b,0,3,4,1,1-", r"column 6 \(gaps\): '1-' is neither"),
        ("b,0,3,4,1,2-1", r"column 6 \(gaps\): has \[2, 1\)"),
        ("b,0,3,1.5E+00", "is not a whole number"),
        ("b,0,3,4,1,,7", "line 4, column 7: '7' lies beyond"),
        ('"b,0,3,4\nc,0,3,4', "line 4: .* quotation mark"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named(saved, row, message):
    with pytest.raises(tx.Error, match=message):
        read_csv(saved(f"A title\nid,lower,upper,size,alignment,gaps\na,0,3,4\n{row}\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,0,3,4\n", "has no header"),
        ("id,lower,upper,size\n,(step),(step),(bytes)\na,0,3,4\n", "line 2.*a row of units"),
        ("title\nid,lower,upper,bytes\n", "line 2: the header has no column size"),
        ("id,lower,upper,size,end\n", r"column 5 \(end\): means the same as column 3"),
        (b"PK\x03\x04\x00\x00", "is not text"),
    ],
)
def test_a_bad_file_is_named(saved, content, message):
    with pytest.raises(tx.Error, match=f"in.csv.*{message}"):
        read_csv(saved(content))


def test_the_size_limit(saved, monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_BYTES", 2**20)
    with pytest.raises(tx.Error, match="larger than the limit of 1 MiB"):
        read_csv(saved(CLEAN + "\n" * 2**20))


def test_a_missing_file(tmp_path):
    with pytest.raises(tx.Error, match="cannot be read: No such file"):
        read_csv(tmp_path / "absent.csv")
    with pytest.raises(tx.Error, match="takes a path"):
        read_csv(0)


def test_the_command_writes_a_solution_that_reads_back(saved, capsys):
    path = saved(
        "id;start;end;size;alignment;hint;gaps;note\na;0;8;8;1;-1;3-5;x\nb;3;5;6;1;0;;\nc;0;8;3;4;-1;0-0@1:2;\n"
    )
    assert main(["plan", path, "--capacity", "11", "--output", "out.csv"]) == 0
    assert capsys.readouterr() == (
        "optimal: 3 buffers, height 11, lower bound 11\n",
        "torch-ext: the column 'note' is ignored\n",
    )
    solution = read_csv("out.csv")
    assert_valid(read_csv(path), {buffer.id: buffer.offset for buffer in solution}, 11)
    assert [(b.lower, b.upper, b.gaps) for b in solution] == [(b.lower, b.upper, b.gaps) for b in read_csv(path)]
    assert sorted(os.listdir()) == ["in.csv", "out.csv"]


def test_ids_stay_plain_text(saved):
    ids = ["<script>alert(1)</script>", 'a"b, c;d', "]]>&amp;", "two\nlines", "=1+1", "bell\a"]
    rows = "".join('"{}",0,1,8\n'.format(name.replace('"', '""')) for name in ids)
    assert main(["plan", saved("id,lower,upper,size\n" + rows), "--output", "out.csv", "--svg", "out.svg"]) == 0
    assert [buffer.id for buffer in read_csv("out.csv")] == ids
    picture = ElementTree.parse("out.svg")
    assert {element.tag.removeprefix(SVG) for element in picture.iter()} == {"svg", "path", "rect", "text", "title"}
    assert {element.text for element in picture.iter(f"{SVG}text")} >= {*ids[:-1], "bell\ufffd"}


def test_the_picture_has_time_across_and_offset_up(saved):
    main(["plan", saved("id,lower,upper,size,offset\na,0,2,10,0\nb,1,5,30,10\n"), "--svg", "out.svg"])
    a, b = (
        {key: float(rect.get(key)) for key in ("x", "y", "width", "height")}
        for rect in ElementTree.parse("out.svg").iter(f"{SVG}rect")
    )
    expected = (a["x"] + a["width"] / 2, a["y"] - 3 * a["height"], 2 * a["width"], 3 * a["height"])
    assert tuple(b.values()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("options", "code", "status", "complaint"),
    [
        ([], 0, "timeout", ""),
        (["--capacity", "2000"], 0, "fits", ""),
        (["--capacity", "1610"], 1, "timeout", "--time-limit"),
        (["--capacity", "0"], 1, "infeasible", "no plan fits"),
    ],
)
def test_exit_codes(saved, capsys, options, code, status, complaint):
    assert main(["plan", saved(ENDLESS), "--time-limit", "0.01", *options]) == code
    out, err = capsys.readouterr()
    assert out.startswith(status) and complaint in err and bool(err) == bool(complaint)


@pytest.mark.parametrize("option", ["--capacity=-1", "--capacity=1k", "--time-limit=nan"])
def test_bad_options(saved, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", saved(CLEAN), option])
    assert "is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "svg", "message"),
    [
        (CLEAN + "c,0,x,4\n", "out.svg", "line 4, column 3"),
        (CLEAN, "absent/out.svg", "absent/out.svg cannot be written"),
        (CLEAN, ".", "Is a directory"),
        (CLEAN, "in.csv", "would overwrite"),
        ("id,lower,upper,size,offset\na,0,1,4,0\nb,0,1,4,2\n", "out.svg", "are pinned at 0 and 2"),
    ],
)
def test_bad_input_changes_no_file(saved, tmp_path, capsys, content, svg, message):
    (tmp_path / "out.csv").write_text("earlier")
    assert main(["plan", saved(content), "--output", "out.csv", "--svg", svg]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["in.csv", "out.csv"] and (tmp_path / "out.csv").read_text() == "earlier"


def test_a_full_disk_changes_no_file(saved, tmp_path, monkeypatch, capsys):
    synced = []

    def fail_the_second_time(descriptor):
        if synced:
            raise OSError(28, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(command.output_files.os, "fsync", fail_the_second_time)
    assert main(["plan", saved(CLEAN), "--output", "out.csv", "--svg", "out.svg"]) == 2
    assert "out.svg cannot be written: No space" in capsys.readouterr().err
    assert os.listdir() == ["in.csv"]


def test_a_link_and_a_mode_are_kept(saved, tmp_path):
    (tmp_path / "target.csv").touch(0o640)
    (tmp_path / "link.csv").symlink_to("target.csv")
    main(["plan", saved(CLEAN), "--output", "link.csv"])
    assert (tmp_path / "link.csv").is_symlink() and len(read_csv("target.csv")) == 2
    assert (tmp_path / "target.csv").stat().st_mode & 0o777 == 0o640


def test_progress_on_a_terminal_and_ctrl_c(saved):
    screen, terminal = pty.openpty()
    arguments = ["plan", saved(ENDLESS), "--time-limit", "600", "--output", "out.csv"]
    process = subprocess.Popen(
        [sys.executable, "-m", "torch_ext", *arguments],
        stderr=terminal,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = b""
        while b"of 600 s: height 1639, lower bound 1600" not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
        os.close(screen)
    assert os.listdir() == ["in.csv"]


def test_a_gap_counts_where_it_meets_the_lifetime(saved):
    (buffer,) = read_csv(saved("id,lower,upper,size,gaps\na,2,8,1E+06,0-3@0:4 5-11 20-30\n"))
    assert buffer == Buffer("a", 2, 8, 10**6, gaps=[(2, 3, 0, 4), (5, 8)])

import io
import shutil
import stat
import tarfile
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from onecard.data.archives import unpacking
from onecard.data.archives.downloads import place_archives
from onecard.data.archives.reading import ArchiveFile
from onecard.messages import UserError
from onecard.trainer.progress import counted
from onecard.trainer.task.finding import families, find_task
from tests.gscnn import files as gscnn
from tests.helpers import quick_only, task_for
from tests.points import Points, config_for
from tests.verdict import archives
from tests.verdict.archives import DOWNLOADS, contents, write_archive

# For each benchmark: a preset, what writes its archives, and the samples of its splits.
BENCHMARKS = {
    "sceneflow": ("psmnet_1gpu", archives.sceneflow, {"train": 3, "val": 1}),
    "kitti2015": ("psmnet_1gpu", partial(archives.kitti, 2015), {"train": 2, "val": 1}),
    "kitti2012": ("psmnet_1gpu", partial(archives.kitti, 2012), {"train": 2, "val": 1}),
    "middlebury": ("psmnet_1gpu", archives.middlebury, {"train": 1, "val": 1}),
    "eth3d": ("psmnet_1gpu", archives.eth3d, {"train": 1, "val": 1}),
    "composition1k": ("dim_1gpu", archives.composition1k, {"train": 8, "val": 2, "test": 4}),
    "distinctions646": ("dim_1gpu", archives.distinctions646, {"train": 8, "val": 2, "test": 4}),
    "alphamatting": ("dim_1gpu", archives.alphamatting, {"train": 4, "val": 2, "test": 6}),
    "market1501": ("reid_1gpu", archives.market1501, {"train": 12, "query": 2, "gallery": 8}),
    "cuhk03np": ("reid_1gpu", archives.cuhk03np, {"train": 12, "query": 2, "gallery": 8}),
    "msmt17": ("reid_1gpu", archives.msmt17, {"train": 4, "query": 2, "gallery": 4}),
    "cityscapes": ("gscnn_1gpu", archives.cityscapes, {"train": 2, "val": 2, "test": 1}),
    "camvid": ("gscnn_1gpu", archives.camvid, {"train": 1, "val": 1, "test": 1}),
    "youtubevos": ("dmmnet_1gpu", archives.youtubevos, {"train": 8, "val": 4, "test": 4}),
    "davis": ("dmmnet_1gpu", archives.davis, {"train": 3, "val": 3, "test": 3}),
}
FILES = {f"pictures/{index}.bin": np.random.default_rng(index).bytes(3000) for index in range(5)}
CITYSCAPES = ("prepare", "--config", "gscnn_1gpu", "data.root=root")


def unpack(*paths, root="root"):
    """Without the command round it, which takes much longer."""
    return unpacking.unpack(place_archives(list(map(Path, paths)), (), {}), Path(root), counted)


def refusal(*paths, root="root"):
    with pytest.raises(UserError) as caught:
        unpack(*paths, root=root)
    return str(caught.value)


def test_every_data_set_with_downloads_is_tried():
    known = {name for family in families() for name, each in find_task(family).data_sets.items() if each.downloads}
    assert known == set(BENCHMARKS)


@pytest.mark.parametrize("name", quick_only(BENCHMARKS, "composition1k", "davis"))
def test_a_benchmark_s_archives_are_found_by_training_and_each_missing_one_is_named(cli, monkeypatch, name):
    if name == "eth3d" and not shutil.which("bsdtar"):
        pytest.skip("needs bsdtar")
    monkeypatch.setattr("onecard.tasks.dmmnet.task.jobs_for", lambda *_: [])  # a detector is slow
    preset, write, counts = BENCHMARKS[name]
    write()
    words = ("prepare", "--config", preset, f"data.name={name}", "--json")
    lacking = cli(*words, status=2).json["missing"]
    needed = sorted(path for path in DOWNLOADS.iterdir() if "test-dev" not in path.name)
    assert sorted(Path(each["name"]).stem for each in lacking) == [path.stem for path in needed]

    for path in needed[:-1]:  # one at a time, as on a small disk
        result = cli(*words, "data.root=in_turn", path, status=None)
        assert sorted(Path(each["name"]).stem for each in result.json["missing"]) == [
            each.stem for each in needed if each > path
        ]
        assert needed[-1].stem in result.err

    result = cli(*words, DOWNLOADS).json
    assert (result["root"], result["missing"]) == (str(Path("datasets", name)), [])
    found = (task := task_for(preset, f"data.name={name}")).splits()
    assert not task.strays()
    assert {split: len(samples) for split, samples in found.items()} == counts


@pytest.mark.full
def test_the_render_pass_chooses_scene_flow_s_archives(cli):
    archives.sceneflow("final")
    words = ("prepare", "--config", "psmnet_1gpu", "data.root=root", DOWNLOADS, "--json")
    assert cli(*words, "data.render_pass=final").json["missing"] == []
    assert {each["name"].split("__")[1] for each in cli(*words, status=2).json["missing"]} == {"frames_cleanpass.tar"}


def test_a_folder_of_downloads_gives_only_the_data_set_s_own_whatever_a_browser_calls_them(cli):
    archives.cityscapes()
    (DOWNLOADS / "gtFine_trainvaltest.zip").rename(DOWNLOADS / "GTFINE_trainvaltest (1).ZIP")
    write_archive(DOWNLOADS / "holiday.zip", FILES)
    assert "holiday.zip in downloads: passed over" in cli(*CITYSCAPES, DOWNLOADS).err
    assert not Path("root/pictures").exists()
    assert Path("root/leftImg8bit_trainvaltest-README").read_text() == "leftImg8bit"


def test_another_data_set_s_archive_names_its_setting(cli):
    archives.kitti(2015)
    for given in (DOWNLOADS, DOWNLOADS / "data_scene_flow.zip"):
        assert "data.name=kitti2015" in cli("prepare", "--config", "psmnet_1gpu", given, status=2).err
    assert not Path("datasets").exists()


def test_a_folder_of_one_s_own_is_unpacked_into_an_empty_folder(cli):
    gscnn.write_folder(archives.LOOSE, 3)
    Path("root").mkdir()
    words = (*CITYSCAPES, "data.name=folder", archives.pack("images.zip", "images"), archives.pack("labels.tar.gz"))
    assert "train 2, val 1" in cli(*words).out


def test_fd_gan_says_where_poses_are(cli):
    for preset, site in (("reid_1gpu", "anu.edu.au/Project"), ("fdgan_stage2_1gpu", "github.com/yxgeee/FD-GAN")):
        (missing,) = cli("prepare", "--config", preset, "--json", status=2).json["missing"]
        assert site in missing["site"]
    archives.market1501()
    assert "has no poses" in cli("prepare", "--config", "fdgan_stage2_1gpu", DOWNLOADS, status=2).err


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
@pytest.mark.parametrize("endings", [[""], [".001", ".002", ".003"], [".partaa", ".partab", ".partac"]])
def test_every_format_unpacks_whole_or_in_parts(name, endings):
    whole = write_archive(name, FILES).read_bytes()
    size = -(-len(whole) // len(endings))
    DOWNLOADS.mkdir()
    for index, ending in enumerate(endings):
        (DOWNLOADS / f"{name}{ending}").write_bytes(whole[index * size : (index + 1) * size])
    assert unpack(DOWNLOADS) == {str(DOWNLOADS / name): 5}
    assert contents("root") == FILES
    for lost in endings[::-1][:2] if len(endings) > 1 else ():
        (DOWNLOADS / f"{name}{lost}").rename("aside")
        assert "missing" in refusal(DOWNLOADS, root="other")
        Path("aside").rename(DOWNLOADS / f"{name}{lost}")
    assert not Path("other").exists()


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2"])
def test_an_unfinished_download_or_a_web_page_is_refused(name):
    whole = write_archive(name, FILES).read_bytes()
    between_files = 2 * 3584  # where `tarfile` itself sees no fault
    holed = whole[:between_files] + bytes(3584) + whole[between_files + 3584 :]
    for content in (
        whole[:between_files],
        whole[:5000],
        b"<html>Please log in</html>",
        b"",
        *[holed] * (name != "a.zip"),
    ):
        Path(name).write_bytes(content)
        assert f"{name} is damaged" in refusal(name)
    assert not Path("root").exists()


def test_a_file_with_a_wrong_checksum_is_not_kept():
    whole = bytearray(write_archive("a.zip", FILES).read_bytes())
    whole[7000] ^= 1
    Path("a.zip").write_bytes(whole)
    assert "a.zip is damaged" in refusal("a.zip")
    assert not Path("root").exists()


@pytest.mark.parametrize("archive", ["a.zip", "a.tar"])
@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "..\\outside", "C:/outside", "{}/outside"])
def test_a_name_that_leads_outside_is_refused_before_anything_is_written(archive, name, tmp_path):
    write_archive(archive, FILES | {name.format(tmp_path): b"x"})
    assert "outside data.root" in refusal(archive)
    assert sorted(map(str, Path().iterdir())) == [archive]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, "zip"])
def test_a_link_in_an_archive_is_refused(kind):
    if kind == "zip":
        with zipfile.ZipFile(name := "a.zip", "w") as archive:
            (info := zipfile.ZipInfo("link")).external_attr = stat.S_IFLNK << 16
            archive.writestr(info, "..")
    else:
        with tarfile.open(name := "a.tar", "w") as archive:
            info = tarfile.TarInfo("link")
            info.type, info.linkname = kind, ".."
            archive.addfile(info, io.BytesIO())
    assert "'link', a link" in refusal(name)
    assert not Path("root").exists()


def test_the_target_may_be_a_link_but_none_inside_it_is_written_through():
    for folder in ("disk", "elsewhere"):
        Path(folder).mkdir()
    Path("root").symlink_to("disk", target_is_directory=True)
    Path("disk/pictures").symlink_to("../elsewhere", target_is_directory=True)
    assert "leads by a link" in refusal(write_archive("a.zip", FILES))
    assert contents("elsewhere") == {}
    Path("disk/pictures").unlink()
    unpack("a.zip")
    assert contents("disk") == FILES


def test_a_user_s_differing_file_is_kept_and_a_lost_one_comes_back(monkeypatch):
    unpack(write_archive("a.tar.gz", FILES))
    with monkeypatch.context() as patched:
        patched.delattr(ArchiveFile, "members")  # it is not read again
        assert unpack("a.tar.gz") == {"a.tar.gz": 0}
    Path("root/pictures/1.bin").unlink()
    Path("root/pictures/3.bin").write_bytes(mine := bytes(3000))
    assert f"not overwritten: {Path('root/pictures/3.bin')}" in refusal("a.tar.gz")
    assert Path("root/pictures/3.bin").read_bytes() == mine
    Path("root/pictures/3.bin").unlink()
    assert unpack("a.tar.gz") == {"a.tar.gz": 2}
    assert contents("root") == FILES


@pytest.mark.parametrize(
    ("other", "words"),
    [({"pictures/0.bin": b"x"}, "not overwritten"), ({"pictures": b"x"}, "name of one of its folders")],
)
def test_archives_that_disagree_are_refused(other, words):
    assert words in refusal(write_archive("a.zip", FILES), write_archive("b.tar", other | {"more": b"y"}))
    assert contents("root") == FILES


@pytest.mark.parametrize("name", ["a.zip", "a.tar.bz2"])
def test_what_the_disk_cannot_hold_is_refused_by_its_unpacked_size(monkeypatch, name):
    def usage(path):
        return SimpleNamespace(free=1.5 * 2**20 - sum(each.stat().st_size for each in Path().glob("root/.*/stage/*")))

    write_archive(name, {"a": bytes(2**20), "b": bytes(2**20)})
    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert "nothing was unpacked" in refusal(name)
    assert not Path("root").exists()
    Path("root").mkdir()
    Path("root/a").write_bytes(bytes(2**20))  # only the rest needs room
    assert unpack(name) == {name: 1}


def test_a_compressed_tar_is_read_once_after_the_disk_and_the_time_are_told(monkeypatch, caplog):
    write_archive("a.tar.bz2", FILES)
    members, passes = ArchiveFile.members, []
    monkeypatch.setattr(ArchiveFile, "members", lambda self: passes.append(caplog.text) or members(self))
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9000))
        assert ("nothing was unpacked" in refusal("a.tar.bz2"), passes) == (True, [])
    with caplog.at_level("INFO", "onecard"):
        unpack("a.tar.bz2")
    assert ["minute(s)" in said for said in passes] == [True]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_past_the_ratio_of_compression_is_refused(name):
    assert "more than 200 times its size" in refusal(write_archive(name, {"zeros": bytes(2**26 + 1)}))
    assert not Path("root").exists()


@pytest.mark.parametrize(("inside", "found"), [("images/0", "{}/images/0"), ("images/{}/0", "images/{}/0")])
def test_archives_that_only_their_names_tell_apart_stay_apart(inside, found):
    unpack(*(write_archive(f"{split}.zip", {inside.format(split): split.encode()}) for split in ("train", "val")))
    assert contents("root") == {found.format(split): split.encode() for split in ("train", "val")}


def test_accents_survive_a_zip_that_does_not_flag_them():
    whole = write_archive("a.zip", {"for..t": b"x"}).read_bytes()
    Path("a.zip").write_bytes(whole.replace(b"for..t", "forêt".encode()))
    unpack("a.zip")
    assert contents("root") == {"forêt": b"x"}


def test_an_interrupted_unpacking_is_not_trained_on_and_goes_on_when_it_is_run_again(cli, monkeypatch):
    archives.cityscapes()
    cli("prepare", "--config", "gscnn_1gpu", "data.root=whole", DOWNLOADS)
    members = ArchiveFile.members

    def stopping(archive):
        yield from members(archive)
        if Path("root/gtFine").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(ArchiveFile, "members", stopping)
        assert "same command again" in cli(*CITYSCAPES, DOWNLOADS, status=130).err
    for command in ("data", "prepare"):
        assert "leftImg8bit_trainvaltest.zip did not finish" in cli(command, *CITYSCAPES[1:], status=2).err
    assert list(cli(*CITYSCAPES, DOWNLOADS, "--json").json["unpacked"].values()) == [0, 7]
    assert contents("root") == contents("whole")


def test_half_a_file_that_a_kill_left_is_replaced():
    (left := Path("root", unpacking.RECORDS, "stage/pictures/0.bin")).parent.mkdir(parents=True)
    left.write_bytes(b"half")
    unpack(write_archive("a.zip", FILES))
    assert contents("root") == FILES


def test_two_commands_do_not_write_at_once():
    Path("root", unpacking.RECORDS).mkdir(parents=True)
    with FileLock(Path("root", unpacking.RECORDS, "lock")):
        assert "Another `onecard prepare`" in refusal(write_archive("a.zip", FILES))


def test_mistakes_name_their_remedies(cli, monkeypatch):
    prepare = partial(cli, "prepare", *config_for(Points), "data.root=root")  # a task of one's own takes any archive
    write_archive("a.zip", FILES)
    Path("a.7z").write_bytes(b"7z")
    monkeypatch.setenv("PATH", "")
    assert "the program bsdtar" in prepare("a.7z", status=2).err
    assert "no file or folder b.zip" in prepare("b.zip", status=2).err
    assert "points.yaml is not an archive" in prepare("points.yaml", status=2).err
    assert "Give the archives after" in prepare("a.zip", "data.root=a.zip", status=2).err
    assert "data.name=" in cli("prepare", "--config", "reid_1gpu", "data.name=sample", "a.zip", status=2).err
    assert "prepare those next" in prepare(write_archive("outer.tar", {"a.zip": Path("a.zip").read_bytes()})).err

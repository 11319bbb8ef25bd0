import json
import stat
from contextlib import closing

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from barreleye import BarreleyeError
from barreleye.analytics.catalog import register_cameras
from barreleye.camera.rig import parse_rig
from barreleye.media.sources import list_sources
from barreleye.service.feeds import generate_rig, list_source_feeds, restore_legacy_names
from barreleye.service.rig_file import Drawing, EditConflictError, RigFile, serialize_drawing
from barreleye.storage.database import Database

FRAME = (640, 480)
LINE, SQUARE = [[5, 6], [300, 200.5]], [[10, 10], [90, 10], [90, 90], [10, 90]]
RIG = """\
# The shop.
cameras:
-   name: front   # by the door
    source: 'rtsp://me:p@ss #1@192.0.2.7/live?key=${KEY}'
    lines:
        door: [[1, 2], [300, 400]]  # stays
        no:
        - [10, 20]
        - [30, 400]

    # The yard is next.
-   {name: 010, source: yard.mp4, height: 3.50}
sites:
    shop: {entrances: [door], reset: 3:00}
"""


def save_drawing(rig, drawing, index=0):
    """Save with each shape's index as its id."""
    config, keys = rig.rig.cameras[index], ("lines", "zones", "bays")
    ids = {key: {name: id for id, name in enumerate(getattr(config, key))} for key in keys}
    rig.save(index, drawing, FRAME, lambda config: config, ids)


def save_changes(path, index=0, **changes):
    rig = RigFile(path)
    drawing = serialize_drawing(rig.rig.cameras[index], FRAME) | changes
    save_drawing(rig, Drawing.model_validate_json(json.dumps(drawing)), index)
    return serialize_drawing(RigFile(path).rig.cameras[index], FRAME)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG)
    return tmp_path / "rig.yaml"


@pytest.mark.parametrize("start, newline", [("", "\n"), ("", "\r"), ("\ufeff", "\r\n")])
def test_saving_changes_only_what_was_edited(path, start, newline):
    path.write_bytes((start + RIG.replace("\n", newline)).encode())
    lines = {"way in": [[1, 2], [300, 400]], "new": LINE}
    save_changes(path, lines=lines, bays={"a/#": SQUARE}, renamed={"lines": {"door": "way in"}})
    expected = RIG.replace("door:", "way in:").replace("[door]", "[front/way in]")
    expected = expected.replace(
        "        no:\n        - [10, 20]\n        - [30, 400]\n",
        f"        new: {LINE}\n    size: [640, 480]\n    bays:\n      a/#: {SQUARE}\n",
    )
    assert path.read_bytes().decode() == start + expected.replace("\n", newline)


@pytest.mark.parametrize(
    ("ids", "entrance"),
    [({"no": 0, "door": 1}, "front/no"), ({"no": 0}, "front/no"), ({"door": 0}, "door")],
    ids=["swapped", "renamed over a deleted line", "deleted name reused"],
)
def test_a_site_follows_its_line_by_id(path, ids, entrance):
    lines = {"door": LINE, "no": LINE[::-1]}
    assert save_changes(path, lines=lines, ids={"lines": ids})["lines"] == lines
    assert f"entrances: [{entrance}]" in path.read_text() and "# The yard" in path.read_text()


def test_a_link_and_the_files_mode_stay(path):
    path.chmod(0o640)
    (link := path.with_name("link.yaml")).symlink_to(path)
    assert save_changes(link, 1, mask=[SQUARE])["mask"] == [SQUARE]
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert "{name: 010, source: yard.mp4, height: 3.50, size: [640, 480], mask:" in path.read_text()


def test_a_line_whose_anchor_is_in_use_is_not_deleted(path):
    path.write_text(text := f"cameras:\n- lines:\n    a: &same {LINE}\n    b: *same\n")
    with pytest.raises(BarreleyeError, match="YAML anchor"):
        save_changes(path, lines={"b": LINE})
    assert path.read_text() == text


names = st.sampled_from(["a", "b", "no", "010", "<b>x", "a/#", "a: b", "é 🚗", "'\"", "${X}"])
lines = st.dictionaries(names, st.sampled_from([LINE, LINE[::-1]]), max_size=3)
zones = st.dictionaries(names, st.just(SQUARE), max_size=2)


@given(lines, lines, zones, st.sampled_from(["block", "flow", "json", "json lines"]))
def test_any_edit_reads_back_in_any_style(tmp_path_factory, before, after, zones, style):
    content = {"cameras": [{"name": "one", "lines": before}, {"name": "two", "zones": zones}]}
    content = json.loads(json.dumps(content))  # so that equal lines are not dumped as aliases
    text = yaml.safe_dump(content, default_flow_style=style == "flow", sort_keys=False)
    if "json" in style:
        text = json.dumps(content, indent=2 if "lines" in style else None, ensure_ascii=False)
    (path := tmp_path_factory.mktemp("rig") / "rig.yaml").write_text(text, "utf-8")
    alerts = [{"zone": name, "capacity": 3} for name in zones]
    save_changes(path, lines=after, zones=zones, alerts=alerts)
    first, second = (json.loads if "json" in style else yaml.safe_load)(path.read_text("utf-8"))[
        "cameras"
    ]
    assert (first["lines"], first.get("zones", {}), first.get("alerts", [])) == (
        after,
        zones,
        alerts,
    )
    assert second == content["cameras"][1]


@pytest.mark.parametrize(
    "changes, error_message",
    [
        ({"version": "old"}, "someone else"),
        ({"size": [320, 240]}, "640x480"),
        ({"zones": {"bow": [[0, 0], [90, 90], [90, 0], [0, 90]]}}, "'bow' crosses itself"),
        ({"lines": {}}, "site 'shop'"),
        ({"alerts": [{"zone": "none", "dwell": 3}]}, "'none'"),
        ({"mask": [[[-5, -5], [2000, -5], [-5, 2000]]]}, "hides the whole frame"),
    ],
)
def test_a_rejected_drawing_leaves_the_rig_unchanged(path, changes, error_message):
    with pytest.raises(BarreleyeError, match=error_message) as raised:
        save_changes(path, **changes)
    assert isinstance(raised.value, EditConflictError) == ("version" in changes)
    assert path.read_text() == RIG and "p@ss" not in str(raised.value)


def test_what_was_typed_into_the_rig_meanwhile_is_kept_or_is_a_conflict(path):
    rig = RigFile(path)
    drawing = Drawing(**serialize_drawing(rig.rig.cameras[0], FRAME) | {"bays": {"one": SQUARE}})
    path.write_text(RIG.replace("[1, 2]", "[3, 4]"))
    with pytest.raises(EditConflictError):
        save_drawing(rig, drawing)
    path.write_text(RIG.replace("3.50", "4"))
    save_drawing(rig, drawing)
    assert "height: 4}" in path.read_text() and "one:" in path.read_text()


def test_an_edit_never_reaches_another_camera_through_an_anchor(path):
    text = f"cameras:\n- name: a\n  lines: &both\n    x: {LINE}\n- name: b\n  lines: *both\n"
    path.write_text(text)
    with pytest.raises(BarreleyeError, match="anchor"):
        save_changes(path, lines={"x": LINE[::-1]})
    assert save_changes(path, 1, lines={"y": LINE})["lines"] == {"y": LINE}
    assert list(RigFile(path).rig.cameras[0].lines) == ["x"]


def test_the_services_own_rig_holds_no_secret_and_keeps_its_drawings(tmp_path):
    path = tmp_path / "rig.yaml"
    urls = [f"rtsp://me:hunter22@192.0.2.7/s3cr3tt0k3n?channel={n}" for n in (1, 2)]
    [first] = list_source_feeds(generate_rig(path, one := list_sources(urls[1]), {}).rig, one)
    save_changes(path, lines={"door": LINE})
    rig = generate_rig(path, both := list_sources(urls), {"mount": "wall"}).rig
    feeds = list_source_feeds(rig, both)
    assert [list(rig.cameras[feed.entry].lines) for feed in feeds] == [[], ["door"]]
    assert feeds[1].name == first.name != feeds[0].name
    assert [camera.mount for camera in rig.cameras] == ["wall", "wall"]
    assert "hunter22" not in path.read_text() and "s3cr3t" not in path.read_text()


# Two URLs, and their names in version 0.5.0 with the key b"test key".
LEGACY_NAMES = {
    "rtsps://192.0.2.7:7441/5nPr7RCmueGTKMP7?enableSrtp": "rtsps://192.0.2.7:7441/***~1c42bdcb",
    "rtsps://192.0.2.7:7441/q8XwT2mZk4LpR9vB?enableSrtp": "rtsps://192.0.2.7:7441/***~48348570",
}


@pytest.mark.parametrize(
    ("has_key", "camera_count", "carries_over"),
    [(True, 2, True), (False, 1, True), (False, 2, False)],
)
def test_the_cameras_of_0_5_0_keep_their_names(
    tmp_path, monkeypatch, caplog, has_key, camera_count, carries_over
):
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path))
    if has_key:
        (tmp_path / "url-names.key").write_bytes(b"test key")
    urls = list(LEGACY_NAMES)[:camera_count][::-1]
    stems = [f"192-0-2-7-7441-{LEGACY_NAMES[url][-8:]}" for url in urls]
    entries = [
        {"name": stem, "source": LEGACY_NAMES[url]} for stem, url in zip(stems, urls, strict=True)
    ]
    (path := tmp_path / "rig.yaml").write_text(yaml.safe_dump({"cameras": entries[::-1]}))
    shared_rig = parse_rig("cameras: [{name: all}]", path)
    sources = list_sources(urls)
    with closing(Database(tmp_path / "db")) as database:
        register_cameras(database, {f"all ({stem})": stem for stem in [*stems, "clip"]})
        for _ in range(2):
            feeds = list_source_feeds(generate_rig(path, sources, {}).rig, sources)
            assert ([feed.name for feed in feeds] == stems) == carries_over
            # Sources that share an entry of the user's rig have their stem in their name.
            feeds = list_source_feeds(shared_rig, [*sources, *list_sources(0)])
            names = [feed.name for feed in restore_legacy_names(feeds, shared_rig, database)]
            assert (names[:-1] == [f"all ({stem})" for stem in stems]) == carries_over
            (tmp_path / "url-names.key").unlink(missing_ok=True)
    assert ("cannot match" in caplog.text) != carries_over

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support.videos import moving_frames, packets_of, read_video, write_video

import rollmill
from rollmill.errors import CorpusError, SourceError
from rollmill.operators.codecs.video import DepthScale, VideoColumn, open_video
from rollmill.operators.corpus.reading.episode import episode_data
from rollmill.operators.storage import Location

CAMERA = "observation/camera"


def column_of(path, *how):
    file = open_video(Location.parse(path))
    return VideoColumn.of([(file, range(len(file.table)))], *how)


def store(url, columns, **options):
    with rollmill.Writer(url, name="arm", **options) as writer:
        for number, column in enumerate(columns):
            writer.add({CAMERA: column, "action": np.zeros(len(column))}, key=str(number))
    return rollmill.open(url)


def videos_in(url):
    return sorted(Path(url).rglob("*.mp4"))


@pytest.mark.parametrize("kind", ["h264-b-frames", "hevc-open-gop", "av1"])
def test_episodes_cut_between_keyframes_survive_two_moves(tmp_path, any_url, kind):
    path = write_video(tmp_path / "source.mp4", moving_frames(40), kind)
    cuts, expected = [(0, 7), (7, 7), (7, 22), (30, 39), (3, 15)], read_video(path)
    source = column_of(path)
    first = store(any_url, [source.slice(*cut) for cut in cuts])
    moved = store(tmp_path / "moved", [episode_data(episode).columns[CAMERA] for episode in first])
    for corpus in (first, moved):
        for episode, (start, stop) in zip(corpus, cuts, strict=True):
            assert_array_equal(episode[CAMERA], expected[start:stop], strict=True)
            assert_array_equal(episode.read(CAMERA, 3, 5), expected[start:stop][3:5])
    assert {packet for file in videos_in(tmp_path / "moved") for packet in packets_of(file)} <= set(packets_of(path))


@pytest.mark.slow
def test_stock_tools_find_each_episodes_frames(tmp_path, url):
    crfs = ["20", "35", "20"]
    paths = [
        write_video(tmp_path / f"{n}.mp4", moving_frames(9, start=n), "h264-b-frames", crf=crf)
        for n, crf in enumerate(crfs)
    ]
    store(url, map(column_of, paths))
    (shard,) = Path(url, "shards").iterdir()
    clips = pq.read_table(shard / "episodes.parquet")[f"clips:{CAMERA}"].to_pylist()
    assert [clip["file"] for (clip,) in clips] == [0, 1, 0]
    for path, (clip,) in zip(paths, clips, strict=True):
        frames = read_video(shard / "videos" / CAMERA / f"{clip['file']}.mp4")
        assert_array_equal(frames[clip["packet"] + clip["skip"] :][: clip["count"]], read_video(path))


@pytest.mark.slow
def test_images_video_encodes_cameras_and_leaves_depth_exact(url):
    frames, depth = moving_frames(12), moving_frames(12)[..., 0]
    with rollmill.Writer(url, name="arm", images="video:h264:15") as writer:
        for key in "ab":
            writer.add({CAMERA: frames, "observation/depth": depth, "action": np.zeros(12)}, key=key)
    episode = rollmill.open(url)[1]
    assert 0 < np.abs(episode[CAMERA].astype(int) - frames).mean() < 4
    assert_array_equal(episode["observation/depth"], depth)
    assert [len(packets_of(file)) for file in videos_in(url)] == [24]


def test_ffv1_keeps_16_bit_depth(url):
    depth = np.random.default_rng(0).integers(0, 65536, (4, 17, 21), np.uint16)
    assert_array_equal(store(url, [depth], images={CAMERA: "video:ffv1"})[0][CAMERA], depth, strict=True)
    assert len(videos_in(url)) == 1


@pytest.mark.slow
def test_lossless_decodes_video_and_the_same_codec_copies_it(tmp_path):
    path = write_video(tmp_path / "source.mp4", moving_frames(6), "av1")
    for images, files in [("lossless", []), ("video", [packets_of(path)])]:
        assert_array_equal(store(tmp_path / images, [column_of(path)], images=images)[0][CAMERA], read_video(path))
        assert list(map(packets_of, videos_in(tmp_path / images))) == files


@pytest.mark.slow
def test_each_episode_keeps_its_own_depth_scale(tmp_path, url):
    codes = np.full((2, 16, 16), 4095, np.uint16)
    path = write_video(tmp_path / "codes.mkv", codes, "ffv1", pixels="gray12le", given="gray12le")
    corpus = store(url, [column_of(path, "float32", (1,), DepthScale(0.1, far, 3.5, True)) for far in (2, 8)])
    assert [episode[CAMERA].mean() for episode in corpus] == pytest.approx([2, 8])


@pytest.mark.parametrize(("position", "message"), [(100, "packet 0 does not match"), (-30, "index does not match")])
def test_a_flipped_bit_raises(tmp_path, url, position, message):
    store(url, [column_of(write_video(tmp_path / "source.mp4", moving_frames(6)))])
    (file,) = videos_in(url)
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorpusError, match=rf"0\.mp4 .*{message}"):
        rollmill.open(url)[0][CAMERA]


@pytest.mark.slow
def test_a_source_that_fails_while_it_is_copied_spoils_no_other_episode(tmp_path, url):
    good = write_video(tmp_path / "good.mp4", moving_frames(6))
    bad = write_video(tmp_path / "bad.mp4", moving_frames(6), container={"movflags": "faststart"}, crf="40")
    bad.write_bytes(bad.read_bytes()[:-10])
    with rollmill.Writer(url, name="arm") as writer:
        with pytest.raises(SourceError, match="cut short"):
            writer.add({CAMERA: column_of(bad)}, key="bad")
        writer.add({CAMERA: column_of(good)}, key="good")
    (episode,) = rollmill.open(url)
    assert_array_equal(episode[CAMERA], read_video(good))


def test_a_window_from_a_bucket_is_one_small_request(tmp_path, proxy, bucket):
    path = write_video(tmp_path / "source.mp4", moving_frames(200))
    episode = store(f"{bucket}/corpus", [column_of(path)])[0]
    episode.read(CAMERA, 0, 1)
    proxy.requests.clear()
    assert_array_equal(episode.read(CAMERA, 101, 103), read_video(path)[101:103])
    assert [request.downloaded for request in proxy.requests] == [sum(map(len, packets_of(path)[100:103]))]

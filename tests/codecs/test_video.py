import contextlib
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.videos import KINDS, moving_frames, packets_of, read_video, write_video

from rollmill.operators.codecs.chunk import Codec
from rollmill.operators.codecs.video import Mp4Writer, VideoColumn, VideoEncoder, encode_video, open_video, write_mp4
from rollmill.operators.errors import EpisodeError, RollmillError, SourceError, UsageError
from rollmill.operators.model.columns import as_column
from rollmill.operators.model.schema import ColumnType
from rollmill.operators.storage import Location

FRAMES = 40


def column_of(path, **options):
    file = open_video(Location.parse(path))
    return VideoColumn.of([(file, np.flatnonzero(file.table.times >= 0))], **options)


def whole(column):
    return column.read(0, len(column))


def error_of(found, frames):
    return np.abs(found.astype(int) - frames).mean()


@pytest.fixture(scope="module", params=KINDS)
def video(request, tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("video") / "source.mp4", moving_frames(FRAMES), request.param)
    return path, read_video(path)


@pytest.mark.slow
def test_any_window_in_any_order_equals_a_plain_decode(video):
    path, expected = video
    column = column_of(path)
    windows = [(start, min(start + length, FRAMES)) for length in (1, 2, 11) for start in range(FRAMES)]
    for start, stop in windows + random.Random(0).sample(windows, len(windows)):
        assert_array_equal(column.read(start, stop), expected[start:stop], strict=True)


def test_reading_in_order_decodes_no_gop_again_and_again(video):
    column = column_of(video[0])
    file, decoded = column.clips[0].file, []

    def fetch_singly(table, packets, fetch=file.fetch):
        for packet in packets:
            decoded.append(packet)
            yield from fetch(table, np.array([packet]))

    file.fetch = fetch_singly
    for start in range(0, FRAMES, 4):
        column.read(start, start + 4)
    assert FRAMES <= len(decoded) <= 2.2 * FRAMES


def test_a_slice_is_saved_with_its_packets_and_shows_only_its_frames(video, tmp_path):
    path, expected = video
    for start, stop in [(0, FRAMES), (3, 4), (6, 19), (8, 15), (17, 38)]:
        write_mp4(column_of(path).slice(start, stop), tmp_path / "part.mp4", 25)
        assert_array_equal(read_video(tmp_path / "part.mp4"), expected[start:stop])
        assert_array_equal(whole(column_of(tmp_path / "part.mp4"))[: stop - start], expected[start:stop])
        assert set(packets_of(tmp_path / "part.mp4")) <= set(packets_of(path))
        with av.open(tmp_path / "part.mp4") as file:
            assert [frame.time for frame in file.decode(video=0)] == pytest.approx(np.arange(stop - start) / 25)


def test_clips_in_any_order_are_where_the_writer_says_for_a_stock_decoder(video, tmp_path):
    path, expected = video
    column, rng = column_of(path), random.Random(1)
    writers, placed = [], []
    for start in [0, 5, 8, 16, *(rng.randrange(FRAMES) for _ in range(30))]:
        (clip,) = column.slice(start, min(FRAMES, start + rng.randint(1, 7))).clips
        if not writers or not writers[-1].accepts(clip):
            writers.append(Mp4Writer(tmp_path / f"{len(writers)}.mp4", 10))
        placed.append((writers[-1].path, writers[-1].add(clip), expected[start : start + clip.count]))
    for writer in writers:
        writer.close()
    stock = {writer.path: read_video(writer.path) for writer in writers}
    for file, place, frames in placed:
        ours = column_of(file)
        assert ours.clips[0].file.table.frame_of[place.packet] + place.skip == place.frame
        assert_array_equal(ours.read(place.frame, place.frame + len(frames)), frames)
        assert_array_equal(stock[file][place.frame : place.frame + len(frames)], frames)


def test_adjacent_clips_share_their_packets(video, tmp_path):
    column, writer = column_of(video[0]), Mp4Writer(tmp_path / "all.mp4", 10)
    assert [writer.add(column.slice(at, at + 5).clips[0]).frame for at in range(0, FRAMES, 5)] == [*range(0, FRAMES, 5)]
    writer.close()
    assert packets_of(writer.path) == packets_of(video[0])


def test_other_codec_parameters_never_share_a_file(tmp_path):
    first, alike, other = (
        column_of(write_video(tmp_path / f"{start}.mp4", moving_frames(6, start=start), crf=crf)).clips[0]
        for start, crf in [(0, "20"), (9, "20"), (5, "35")]
    )
    writer = Mp4Writer(tmp_path / "all.mp4", 10)
    writer.add(first)
    assert (writer.accepts(alike), writer.accepts(other)) == (True, False)
    with pytest.raises(EpisodeError, match="other codec parameters"):
        writer.add(other)


def test_parameter_sets_inside_one_file_do_not_leak_into_the_next(tmp_path):
    plain = write_video(tmp_path / "plain.mp4", moving_frames(8), crf="20")
    inner = write_video(tmp_path / "inner.mp4", moving_frames(8), crf="35", **{"x264-params": "repeat-headers=1"})
    with av.open(plain) as template, av.open(inner) as source, av.open(tmp_path / "mixed.mp4", "w") as target:
        stream = target.add_stream_from_template(template.streams.video[0], opaque=True)
        for packet in source.demux():
            packet.stream = stream
            target.mux([packet] * bool(packet.size))
    assert_array_equal(whole(column_of(tmp_path / "mixed.mp4")), read_video(inner))
    assert_array_equal(column_of(plain).read(4, 8), read_video(plain)[4:])


@pytest.mark.parametrize(
    ("name", "kind", "container"),
    [
        ("first.mp4", "h264-b-frames", {"movflags": "faststart"}),
        ("fragments.mp4", "h264-b-frames", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mov", "h264-b-frames", {}),
        ("a.mkv", "h264-b-frames", {}),
        ("a.ts", "h264-b-frames", {}),
        ("a.avi", "h264-b-frames", {}),
        ("b.avi", "mpeg4", {}),
        ("a.webm", "vp9", {}),
        ("b.webm", "libvpx", {}),
        ("a.flv", "h264", {}),
        ("b.mkv", "ffv1", {}),
    ],
)
def test_other_containers_give_the_same_frames(tmp_path, name, kind, container):
    path = write_video(tmp_path / name, moving_frames(30), kind, container=container)
    assert_array_equal(column_of(path).read(7, 30), read_video(path)[7:])


@pytest.mark.parametrize(("matrix", "red", "blue"), [("smpte170m", 0.299, 0.114), ("bt709", 0.2126, 0.0722)])
@pytest.mark.parametrize(("range_name", "black", "spans"), [("tv", 16, (219, 224)), ("pc", 0, (255, 255))])
def test_colours_follow_the_matrix_and_range_that_a_file_declares(
    tmp_path, matrix, red, blue, range_name, black, spans
):
    y, u, v = 100, 90, 170
    planes = np.broadcast_to(np.uint8([y, u, v])[:, None, None], (3, 32, 32))
    path = tmp_path / "a.mp4"
    with av.open(path, "w") as file:
        tags = {"crf": "1", "colorspace": matrix, "color_range": range_name}
        stream = file.add_stream("libx264", 10, tags, width=32, height=32, pix_fmt="yuv444p")
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes.copy(), "yuv444p")) + stream.encode())
    light = (y - black) / spans[0]
    r = light + 2 * (1 - red) * (v - 128) / spans[1]
    b = light + 2 * (1 - blue) * (u - 128) / spans[1]
    g = (light - red * r - blue * b) / (1 - red - blue)

    assert whole(column_of(path)).mean((0, 1, 2)) == pytest.approx([255 * r, 255 * g, 255 * b], abs=2.5)


def test_a_playlist_cannot_lead_to_another_file(tmp_path):
    write_video(tmp_path / "secret.mp4", moving_frames(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile secret.mp4\n")
    with pytest.raises(SourceError, match=r"list\.mp4 cannot be read: it is damaged, or no video"):
        column_of(tmp_path / "list.mp4")


@pytest.mark.parametrize(
    ("container", "damage", "message"),
    [
        ({}, lambda data: data[: len(data) // 2], "has no index"),
        ({"movflags": "faststart"}, lambda data: data[:-100], "cut short"),
        ({}, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ({}, lambda data: b"", "is empty"),
        ({}, lambda data: data[:1500] + b"\xff" * 900 + data[2400:], "does not decode"),
        ({}, lambda data: data.replace(b"stsz" + bytes(9), b"stsz" + bytes(7) + b"\1\x7f"), "limit is 4,000,000"),
    ],
)
def test_a_damaged_source_is_named_with_its_fault(tmp_path, container, damage, message):
    path = write_video(tmp_path / "bad.mp4", moving_frames(20), container=container)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SourceError, match=f"bad.mp4 .*{message}"):
        whole(column_of(path))


def test_one_flipped_bit_in_our_own_file_raises_and_spares_other_frames(video, tmp_path):
    path = tmp_path / "own.mp4"
    write_mp4(column_of(video[0]), path, 10)
    data, last = bytearray(path.read_bytes()), packets_of(path)[-1]
    data[data.rindex(last) + len(last) - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(SourceError, match=f"packet {FRAMES - 1} does not match its checksum"):
        whole(column_of(path))
    assert_array_equal(column_of(path).read(0, 5), video[1][:5])


@pytest.mark.slow
def test_a_mangled_index_gives_frames_or_a_clear_error(tmp_path):
    path = write_video(tmp_path / "fuzz.mp4", moving_frames(12, 16, 16), "h264-open-gop")
    original, rng, refused = path.read_bytes(), random.Random(2), 0
    for _ in range(400):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(original.index(b"moov") - 4, len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            column = column_of(path)
            write_mp4(column, tmp_path / "copy.mp4", 10)
            column.read(0, min(12, len(column)))
        except RollmillError:
            refused += 1
    assert 50 < refused < 400


@pytest.mark.slow
def test_threads_and_forked_children_read_rightly(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_frames(FRAMES), "h264-b-frames")
    column, expected = column_of(path), read_video(path)

    def check(seed):
        for start in random.Random(seed).choices(range(FRAMES - 2), k=30):
            assert_array_equal(column.read(start, start + 2), expected[start : start + 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(4)))
    child = multiprocessing.get_context("fork").Process(target=check, args=(9,))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("variant", ["h264", "hevc", "av1", "vp9"])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[:, :33, :45], np.s_[..., 0], np.s_[:, :16, :17, :1]], ids=str)
def test_lossy_encoding_keeps_size_order_and_colour_quietly(variant, cut, capfd):
    frames = moving_frames(18)[cut]
    column = encode_video(as_column(frames), Codec("video", 12, variant))
    assert (column.type, column.codec) == (as_column(frames).type, Codec("video", 12, variant))
    assert error_of(whole(column), frames) < 4.5  # At odd sizes, PyAV 15's AV1 varies around 3.9.
    assert np.diff([*column.clips[0].file.table.keys, 18]).max() <= 8
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("dtype", "shape"), [("uint8", (17, 19, 3)), ("uint8", (16, 16, 4)), ("uint8", (17, 19)), ("uint16", (17, 19, 1))]
)
def test_ffv1_keeps_every_bit(dtype, shape):
    frames = np.random.default_rng(0).integers(0, 65536, (5, *shape)).astype(dtype)
    assert_array_equal(whole(encode_video(as_column(frames), Codec("video", None, "ffv1"))), frames, strict=True)


def test_the_encoder_takes_a_frame_at_a_time_and_refuses_a_wrong_one(tmp_path):
    frames = moving_frames(5)
    encoder = VideoEncoder(as_column(frames).type, Codec("video"), tmp_path / "live.mp4", fps=29.97)
    for frame in frames:
        encoder.add(frame)
    with pytest.raises(EpisodeError, match=r"Frame 5 .* expected uint8\[48, 64, 3\]"):
        encoder.add(frames[0, :32])
    assert_array_equal(whole(encoder.finish()), read_video(tmp_path / "live.mp4"))


def test_what_a_codec_cannot_do_is_refused():
    with pytest.raises(EpisodeError, match="cannot hold rows of uint16"):
        VideoEncoder(ColumnType("uint16", (32, 32)), Codec("video"))
    with pytest.raises(EpisodeError, match="wider for HEVC"):
        VideoEncoder(ColumnType("uint8", (32, 16)), Codec("video", None, "hevc"))
    with pytest.raises(UsageError, match="CRF from 0 to 51"):
        VideoEncoder(ColumnType("uint8", (32, 32)), Codec("video", 60))


def test_several_clips_are_copied_if_they_fit_and_else_encoded(tmp_path):
    paths = [write_video(tmp_path / f"{at}.mp4", moving_frames(6, start=at), "h264-b-frames") for at in (0, 6)]
    files = [open_video(Location.parse(path)) for path in paths]
    write_mp4(VideoColumn.of([(file, range(6)) for file in files]), tmp_path / "joined.mp4", 10)
    assert packets_of(tmp_path / "joined.mp4") == packets_of(paths[0]) + packets_of(paths[1])
    gappy = VideoColumn.of([(file, [0, 0, 3, 5]) for file in files])
    write_mp4(gappy, tmp_path / "gappy.mp4", 10)
    assert error_of(read_video(tmp_path / "gappy.mp4"), whole(gappy)) < 4


def test_any_picture_can_be_made_playable(tmp_path):
    depth = np.linspace(0.5, 2, 3, dtype=np.float32)[:, None, None] * np.ones((17, 21), np.float32)
    assert write_mp4(as_column(depth), tmp_path / "depth.mp4", 5, playable=True).variant == "h264"
    frames = read_video(tmp_path / "depth.mp4")
    assert frames.shape == (3, 18, 22, 3)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 128, 255], abs=4)


def test_encoding_av1_leaves_no_thread_with_real_time_priority():
    """SVT-AV1 takes it where it may, which is as root."""
    frames = moving_frames(2)
    encoder = VideoEncoder(as_column(frames).type, Codec("video", variant="av1"))
    encoder.add(frames[0])

    policies = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            policies.add(os.sched_getscheduler(int(thread)))

    assert policies == {os.SCHED_OTHER}
    assert len(encoder.finish()) == 1

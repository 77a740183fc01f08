import av
import numpy as np
import pytest
from support.episodes import write_corpus
from support.footage import red_at, write_filmed

import rollmill
from rollmill.errors import EpisodeError, UsageError


def frames_of(path):
    with av.open(str(path)) as file:
        rate = file.streams.video[0].average_rate
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(int), rate


def test_a_corpus_and_an_episode_sum_themselves_up_and_text_stays_text(url):
    write_filmed(url)
    with rollmill.edit(url) as edit:
        edit.relabel("lab/e1", instruction="<b>stack</b>", metadata={"<i>": "<i>"})
    corpus = rollmill.open(url)
    whole, episode = corpus._repr_html_(), corpus[1]._repr_html_()
    assert "3 episodes, 120 steps, 1 dataset" in whole
    assert "<td>33%</td>" in whole
    assert "40 steps, return 40, success True" in episode
    assert episode.count("<img ") == 15
    for html in (whole, episode):
        assert "uint8[24, 32, 3]" in html
        assert "&lt;b&gt;stack" in html
    assert "<td><i>" not in episode
    assert "0 episodes" in corpus[:0]._repr_html_()


def test_an_episode_saves_as_one_video_of_all_cameras(url, tmp_path):
    rollmill.open(write_filmed(url, 1))[0].save_video(tmp_path / "new" / "all.mp4")
    frames, rate = frames_of(tmp_path / "new" / "all.mp4")
    assert (frames.shape, rate) == ((41, 24, 96, 3), 20)
    for column in (16, 48):
        assert frames[:40, 12, column, 0] == pytest.approx(red_at(np.arange(40)), abs=6)
    near, far = frames[0, 12, 66], frames[0, 12, 94]
    assert (near[0] > near[2], far[0] < far[2]) == (True, True)


def test_one_video_camera_is_saved_without_encoding_it_again(url, tmp_path):
    episode = rollmill.open(write_filmed(url, images="video"))[1]
    episode.save_video(tmp_path / "front.mp4", "observation/front", fps=5)
    frames, rate = frames_of(tmp_path / "front.mp4")
    assert rate == 5
    np.testing.assert_array_equal(frames, episode["observation/front"])


def test_saving_says_which_cameras_there_are(url, tmp_path):
    with pytest.raises(EpisodeError, match="no pictures"):
        write_corpus(url)[0].save_video(tmp_path / "none.mp4")
    with pytest.raises(UsageError, match="It has observation/front"):
        rollmill.open(write_filmed(url, 1))["lab/e0"].save_video(tmp_path / "none.mp4", "top")
    with pytest.raises(UsageError, match=r"ending in \.mp4"):
        rollmill.open(url)["lab/e0"].save_video(tmp_path / "none.gif")
    assert not (tmp_path / "none.mp4").exists()

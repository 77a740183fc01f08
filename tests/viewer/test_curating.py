"""Trimming, splitting and labelling in a real browser, and what the pages do when the corpus changes under them."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from support.footage import write_filmed

import rollmill

pytestmark = pytest.mark.slow


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_filtered_list_is_labelled_trimmed_and_split_by_keyboard_alone(page, serve, any_url):
    write_filmed(any_url, 4, images="video")
    with rollmill.edit(any_url) as edit:
        edit.relabel(where="true", success=None)
    before = rollmill.open(any_url)
    heading, position = page.locator("h1"), page.locator("output")
    page.goto(serve(any_url, edit=True) + "/episodes?outcome=unknown")
    expect(heading).to_have_text("4 episodes")
    press(page, "w")
    page.keyboard.type("id IN (SELECT episode FROM steps WHERE reward > 0)\n")
    expect(heading).to_have_text("3 of 4 episodes")
    press(page, "Escape", "n")
    expect(heading).to_have_text("lab/e1")
    press(page, "f", "s", "N")
    expect(heading).to_have_text("lab/e2")
    press(page, "e")
    page.keyboard.type("stack, no fuss\n")
    press(page, "F", "n")
    expect(heading).to_have_text("lab/e3")
    expect(page.locator(".pager")).to_contain_text("1 of 1")
    labels = [(episode.success, episode.instruction) for episode in rollmill.open(any_url)]
    assert labels == [(None, "stack"), (True, "stack"), (False, "stack, no fuss"), (None, "stack")]

    press(page, "s", "ArrowRight", "ArrowRight", "i", "End", "Shift+ArrowLeft", "o")
    expect(page.locator(".cutting")).to_contain_text("Keeps steps 2–30")
    press(page, "Enter", "Enter")
    expect(position).to_have_text("step 0 / 29")
    trimmed = rollmill.open(any_url)["lab/e3"]
    assert trimmed.success is True
    np.testing.assert_array_equal(trimmed["observation/front"], before["lab/e3"]["observation/front"][2:32])

    press(page, "Shift+ArrowRight", "c", "Enter")
    page.keyboard.type("reach\t\n")
    expect(page.locator("#toast")).to_have_text("Split lab/e3 into 2 episodes.")
    expect(page.locator(".facts")).to_contain_text("a piece of lab/e3")
    pieces = list(rollmill.open(any_url)[3:])
    assert [(piece.num_steps, piece.instruction) for piece in pieces] == [(10, "reach"), (19, "stack")]
    assert [piece["observation/state"][0, 0] for piece in pieces] == [302, 312]
    press(page, "P")
    expect(page.locator("#toast")).to_have_text("This is the first episode of the list.")


def test_the_mouse_labels_and_trims_without_disturbing_play(page, serve, url):
    with rollmill.Writer(url, name="lab", metadata={"fps": 100}) as writer:
        steps = np.arange(10_000)
        clocks = {"nanoseconds": 1_700_000_000_000_000_001 + steps * 10**7, "seconds": 1.7e9 + steps / 100}
        writer.add({"action": np.full(10_000, -0.00034585), "observation": clocks}, key="e")
    page.goto(serve(url, edit=True) + "/episode?id=lab/e&step=6")
    button(page, "Step forward").click()
    values = page.locator(".plot .value")
    expect(values).to_have_text(["-0.00034585", "1,700,000,000,070,000,001", "1,700,000,000.07"])
    press(page, "Space")
    expect(page.locator("output")).to_have_text(re.compile(r"step [\d,]{3,} "))
    expect(values.first).to_have_text("-0.00034585")
    button(page, "Success").dblclick()
    expect(page.locator(".facts .tag")).to_have_text("success")
    expect(button(page, "Pause")).to_be_visible()
    button(page, "Delete").click()
    button(page, "Cancel").click()
    expect(page.locator("dialog")).to_have_count(0)  # Until the next frame, its button has the keys.
    press(page, "Space")
    expect(button(page, "Play")).to_be_visible()

    page.get_by_title("End", exact=True).drag_to(page.locator(".band"))
    button(page, "Trim…").click()
    button(page, "Trim episode").click()
    expect(page.locator("#toast")).to_contain_text("Trimmed")
    (episode,) = rollmill.open(url)
    assert (episode.success, episode.num_steps) == (True, pytest.approx(5000, abs=20))


def test_an_edit_is_refused_once_the_page_is_out_of_date(page, serve, url):
    page.goto(serve(write_filmed(url), edit=True) + "/episode?id=lab/e0")
    expect(page.locator("h1")).to_have_text("lab/e0")
    with rollmill.edit(url) as edit:
        edit.trim("lab/e0", 5, 30)
    press(page, "ArrowRight", "i", "Enter", "Enter")
    expect(page.locator("#toast")).to_contain_text("'lab/e0' has changed since it was shown")
    page.get_by_role("button", name="Show version").click()
    expect(page.locator(".facts")).to_contain_text("25 steps")

    shutil.rmtree(url)
    write_filmed(url, 2)
    button(page, "Delete").click()
    button(page, "Delete episode").click()
    expect(page.locator("#toast")).to_contain_text("Another corpus has taken the place")
    assert len(rollmill.open(url)) == 2
    page.reload()
    expect(page.locator(".facts")).to_contain_text("40 steps")


def test_compared_episodes_keep_their_own_clocks_and_the_report_draws_intervals(page, serve, url):
    write_filmed(url)
    with rollmill.Writer(url, name="slow", metadata={"fps": 5}) as writer:
        writer.add({"action": np.arange(20)}, key="e")
    address = serve(url)
    page.goto(address + "/compare?a=slow/e&b=lab/e0&step=21")
    expect(page.locator(".own-step")).to_have_text(["step 5", "step 21"])
    expect(page.get_by_label("Episode A").locator(".value")).to_have_text("5")

    page.get_by_role("link", name="Report").click()
    expect(page.locator("tbody tr").first).to_contain_text(
        re.compile("lab31 of 333.3%6.1% to 79.2%40-59.366 to 139.37")
    )
    page.get_by_label("Group by").fill("room")
    press(page, "Enter")
    expect(page.locator("tbody td:first-child")).to_have_text(["0", "1", "2", "(none)", "All"])
    page.get_by_label("Group by").fill("rooom")
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'room'?")

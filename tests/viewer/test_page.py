"""The page, driven as a person would in a real browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from support.clocks import time_limit_held_until
from support.footage import filmed_episode, red_at, write_filmed

import rollmill

pytestmark = pytest.mark.slow

PIXELS = """([x, y]) => [...document.querySelectorAll('.camera canvas')].map(
    (canvas) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data])"""
STATE = """() => [
    document.querySelector('output').textContent,
    [...document.querySelectorAll('.camera canvas')].map((c) => c.getContext('2d').getImageData(5, 5, 1, 1).data[0]),
]"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    url = write_filmed(tmp_path_factory.mktemp("viewer") / "library")
    with rollmill.Writer(url, name="plain") as writer:
        for number in range(120):
            writer.add({"action": np.zeros(number + 1), "reward": np.ones(number + 1)}, key=f"p{number}")
    return url


def listed(page):
    return page.locator("tbody td:first-child a")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_the_overview_sums_up_and_leads_to_the_episodes(page, serve, library):
    page.goto(serve(library))
    expect(page.locator(".totals dd:not(.note)")).to_contain_text(["123", "7,380", "33.3%"])
    expect(page.locator(".shares")).to_contain_text("zstd")
    page.locator("summary", has_text="lab").click(position={"x": 2, "y": 15})
    expect(page.locator("tr", has_text="observation/front")).to_contain_text("uint8[24, 32, 3]")
    expect(page.locator(".card", has_text="History").locator("tbody tr")).to_have_count(
        rollmill.open(library).version + 1
    )

    page.get_by_role("link", name="40 to 44: 8 episodes").click()
    expect(page.locator("h1")).to_have_text("8 of 123 episodes")


def test_the_table_pages_sorts_and_filters_and_keeps_that_in_its_address(page, serve, library):
    page.goto(serve(library) + "/episodes")
    expect(listed(page)).to_have_count(50)
    page.get_by_role("link", name="Last").first.click()
    expect(listed(page)).to_have_text([f"plain/p{number}" for number in range(97, 120)])

    page.get_by_label("SQL condition").fill("num_steps BETWEEN 40 AND 41")
    page.keyboard.press("Enter")
    expect(listed(page)).to_have_text(["lab/e0", "lab/e1", "lab/e2", "plain/p39", "plain/p40"])
    page.get_by_role("link", name="Return").click()
    expect(listed(page)).to_have_text(["lab/e0", "lab/e1", "plain/p39", "plain/p40", "lab/e2"])
    page.get_by_role("link", name="Return").click()
    expect(listed(page).first).to_have_text("lab/e2")
    page.get_by_label("Outcome").select_option("failure")
    expect(listed(page)).to_have_count(2)
    page.reload()
    expect(listed(page)).to_have_text(["lab/e2", "lab/e0"])

    listed(page).first.click()
    expect(page.locator("h1")).to_have_text("lab/e2")
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("lab/e0")
    for heading in ("lab/e2", "2 of 123 episodes"):
        page.go_back()
        expect(page.locator("h1")).to_have_text(heading)
    page.get_by_label("SQL condition").fill("num_stops > 1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("num_stops")


def test_cameras_and_plots_step_and_play_on_one_cursor(page, serve, library):
    page.goto(serve(library) + "/episode?id=lab/e1&step=7")
    position, values = page.locator("output"), page.get_by_label("observation/state").locator(".value")
    expect(page.locator(".instruction")).to_have_text("stack")
    expect(page.get_by_role("row", name="room")).to_contain_text("1")
    expect(position).to_have_text("step 7 / 40")

    for key, step in [("ArrowRight", 8), ("Shift+ArrowRight", 18), ("ArrowLeft", 17), ("Home", 0), ("End", 40)]:
        page.keyboard.press(key)
        expect(position).to_have_text(f"step {step} / 40")
        expect(values).to_have_text([str(100 + step), re.compile(f"^-?{step}$")])
        assert page.evaluate(STATE)[1][:2] == [red_at(step), red_at(min(step, 39))]
    expect(page).to_have_url(re.compile("step=40"))
    near, far, missing = (page.evaluate(PIXELS, point)[2] for point in ([0, 5], [31, 5], [5, 0]))
    assert (near[0] > near[2], far[0] < far[2], missing) == (True, True, [0, 0, 0, 255])

    page.get_by_label("action").locator(".area").click()  # In the middle.
    expect(position).to_have_text("step 20 / 40")
    for plot in range(3):  # Each has its cursor once it has loaded.
        expect(page.locator(".cursor").nth(plot)).to_have_attribute("style", "left: 50%;")

    page.evaluate(
        f"""() => {{
            window.seen = [];
            const observer = new MutationObserver(() => seen.push(({STATE})()));
            observer.observe(document.querySelector('output'), {{childList: true}});
        }}"""
    )
    page.keyboard.press("Space")
    expect(position).to_have_text("step 40 / 40")
    expect(button(page, "Play")).to_be_visible()
    seen = {int(text.split()[1]): reds[:2] for text, reds in page.evaluate("seen")}
    assert len(seen) >= 8
    assert seen == {step: [red_at(step), red_at(min(step, 39))] for step in seen}


def test_without_edit_there_is_nothing_to_change_it_with(page, serve, library):
    address = serve(library)
    page.goto(address + "/episode?id=lab/e1")
    expect(page.locator("h1")).to_have_text("lab/e1")
    expect(page.locator("#corpus")).to_contain_text("read-only")
    expect(page.get_by_role("button", name=re.compile("Delete|Success"))).to_have_count(0)
    page.get_by_role("main").get_by_role("link", name="Compare").click()
    expect(page.get_by_label("Episode B").locator("h2")).to_contain_text(re.compile("lab/e[02]"))
    expect(button(page, "A is better")).to_have_count(0)


def test_marking_voting_and_deleting_change_the_corpus(page, serve, url):
    address = serve(write_filmed(url), edit=True)
    page.goto(address + "/episode?id=lab/e0")
    button(page, "Success").click()
    expect(page.locator(".facts .tag")).to_have_text("success")
    assert rollmill.open(url)["lab/e0"].success is True

    for pair, choice in [("a=lab/e0&b=lab/e2", "B is better"), ("a=lab/e2&b=lab/e0", "About equal")]:
        page.goto(f"{address}/compare?{pair}")
        expect(page.locator(".camera")).to_have_count(6)
        button(page, choice).click()
        expect(page.locator("#toast")).to_have_text("Vote saved.")
    (pair,) = rollmill.open(url).pairs.table.select(["episode", "episode_2", "votes", "votes_2"]).to_pylist()
    assert list(pair.values()) == ["lab/e0", "lab/e2", 0.5, 1.5]

    page.goto(address + "/episode?id=lab/e0")
    button(page, "Delete").click()
    button(page, "Cancel").click()
    assert len(rollmill.open(url)) == 3
    button(page, "Delete").click()
    button(page, "Delete episode").click()
    expect(page.locator("#toast")).to_have_text("Deleted lab/e0 and 1 preference pair.")
    expect(page.locator("h1")).to_have_text("lab/e1")
    assert "lab/e0" not in rollmill.open(url)


def test_findings_lead_to_their_step(page, serve, url):
    episode = filmed_episode(0)
    episode["observation/state"][12, 0] = np.nan
    with rollmill.Writer(url, name="lab") as writer:
        writer.add(episode, key="bad")
    page.goto(serve(url) + "/findings")
    button(page, "Scan now").click()
    page.get_by_role("row", name="NaN").get_by_role("link").click()
    expect(page.locator("output")).to_have_text("step 12 / 40")
    plot = page.get_by_label("observation/state")
    expect(plot.locator(".value")).to_have_text(["NaN", "-12"])
    expect(plot.locator(".marked")).to_have_count(1)
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator("tbody .tag.warn")).to_have_text("non-finite")


def test_text_from_the_data_stays_text(page, serve, url):
    text = '<b id="markup">&amp; "é" #?%41</b>'
    with rollmill.Writer(url, name=text) as writer:
        writer.add({"action": [np.nan], "info/<i>": [text]}, key=text, instruction=text, metadata={text: text})
    page.goto(serve(url))
    page.get_by_role("link", name=text).click()
    listed(page).click()
    expect(page.locator("h1")).to_have_text(f"{text}/{text}")
    page.get_by_text("1 other column").click()
    for selector in (".instruction", "pre", ".plot p"):
        expect(page.locator(selector)).to_have_text(text)
    expect(page.locator("#markup, h3 i")).to_have_count(0)


def test_an_empty_corpus_says_what_to_do_and_then_shows_a_run(page, serve, url):
    with rollmill.Writer(url, name="gone") as writer:
        writer.add({"action": [1]})
    rollmill.delete(url, "true")
    address = serve(url)
    for path, heading in [
        ("/episodes", "No episodes yet"),
        ("/compare", "Nothing to compare"),
        ("/", "No episodes yet"),
    ]:
        page.goto(address + path)
        expect(page.locator("h1")).to_have_text(heading)

    steps = []
    counting = {"policy": lambda *_: lambda observation: steps.append(1) or 0}
    with time_limit_held_until(lambda: len(steps) > 50):
        rollmill.collect("CartPole-v1", url, episodes=10**6, time_limit=0, **counting, workers=0, progress=False)
    page.reload()
    expect(page.locator(".card", has_text="Runs in progress")).to_contain_text("of 1,000,000")


def test_no_page_is_wider_than_a_phone(page, serve, library):
    address = serve(library, edit=True)
    page.set_viewport_size({"width": 360, "height": 740})
    for path in ("/", "/episodes", "/episode?id=lab/e1", "/compare?a=lab/e0&b=lab/e1", "/findings", "/report"):
        page.goto(address + path)
        expect(page.locator("main .card").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

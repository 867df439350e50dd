from html.parser import HTMLParser

from tests.helpers import greedy, run
from tpullm import Engine
from tpullm.testing import ToyModel, toy_engine

HOSTILE = '<script>alert(1)</script>"><img src=x>&amp;\x1b[2J'


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.tags, self.hints, self.text = set(), [], ""
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.hints += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def test_a_state_shows_its_queues_and_each_kind_of_block():
    engine = toy_engine(block_size=2, num_blocks=8, max_num_seqs=2)
    engine.generate([7, 7, 7], greedy(1))
    for name in "abc":
        engine.add_request([1, 2, 3], greedy(), request_id=name)
    engine.step()
    engine.step()
    assert str(engine.state()).splitlines() == [
        "State after 3 steps: 2 running, 1 waiting, 8 blocks of 2 tokens",
        "Running  prompt  output  computed              blocks",
        "  a (A)  3       2       4         ========..  1-2",
        "  b (B)  3       1       3         =======...  1, 3",
        "Waiting  prompt  output  priority",
        "  c      3       0       0",
        "Blocks: 2 owned, 1 shared (*), 1 cached (+), 4 free (.)",
        "  +*AB....",
    ]
    assert Page(engine).hints[:3] == ["block 0: cached", "block 1: shared by a, b", "block 2: owned by a"]


def test_users_text_stays_text():
    engine = Engine(ToyModel(8, letters=True), num_blocks=8)
    engine.add_request(
        {"prompt": HOSTILE, "prompt_token_ids": [1]}, greedy(2, logprobs=0), request_id=HOSTILE
    )
    things = [engine.plan(), step := engine.step(), engine, engine.state(), output := step.outputs[0]]
    for thing in things:
        page = Page(thing)
        assert page.tags <= {"div", "span", "b", "table", "tr", "th", "td"} and "<script>" in page.text
        assert "\x1b" not in str(thing)
    assert HOSTILE[:-4] in Page(output).text
    (score,) = output.outputs[0].logprobs[0].values()
    assert Page(output.outputs[0]).hints == [f"logprob {score.logprob:.2f}, rank 1"]


def test_huge_things_have_small_displays():
    engine = toy_engine(block_size=1, num_blocks=200_000, max_num_batched_tokens=20_000)
    engine.add_request([5] * 5000, greedy(1, n=20, prompt_logprobs=0))
    for i in range(1000):
        engine.add_request([i % 256] * 50, greedy(1))
    things = [engine.plan(), *run(engine), engine]
    things.append(next(output for step in things[1:-1] for output in step))
    for thing in things:
        assert len(thing._repr_html_()) < 80_000 and len(str(thing)) < 4000
    engine.close()
    assert str(engine).startswith("Engine, closed")

"""Keeping every slot playing, while some wait for the policy and others step."""

from __future__ import annotations

import copy
import time
from collections import defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from ...errors import describe
from ...units import format_duration
from ..policies.client import PolicyClient, Question
from ..policies.hosted import Choice
from ..policies.service import PolicyReply
from ..policy import PolicyError
from ..watchdog import Hung
from .script import Receiver
from .separate_envs import USER_ERRORS
from .stepping import POLICY, Playing, Stepper

_POLL_SECONDS = 0.25
# Half the slots ask a served policy as soon as they have stepped, so that it works while the other half steps.
# Quicker steps than this are not worth the second request.
_GATHER_SECONDS = 0.005
_MOST_REPLIES_LOST = 4


class PlayingSlots:
    """The episodes in play. Each is about to begin, has an observation, awaits a reply, or has actions to play."""

    def __init__(self, stepper: Stepper, count: int, *, is_served: bool) -> None:
        self._stepper, self._count, self._is_served = stepper, count, is_served
        self.episodes: dict[int, Playing] = {}
        self._unbegun: deque[int] = deque()
        self._observed: list[int] = []
        self._questions: list[Question] = []
        self._answered: deque[tuple[int, Choice]] = deque()
        self._slot = 0  # The one whose environment ran last.

    def free_slots(self) -> list[int]:
        if len(self.episodes) == self._count:
            return []
        return [slot for slot in range(self._count) if slot not in self.episodes]

    def fill(self, receiver: Receiver) -> bool:
        """Give the free slots a receiver's next episodes. Returns whether it had enough."""
        for slot in self.free_slots():
            number = receiver.next_number()
            if number is None:
                return False
            self.put(slot, Playing(receiver, number))
        return True

    def put(self, slot: int, episode: Playing) -> None:
        self.episodes[slot] = episode
        self._unbegun.append(slot)

    def advance(self) -> None:
        """Ask about the slots that have an observation, and step those that have an answer."""
        try:
            self._advance()
        except PolicyError:
            raise
        except USER_ERRORS as error:
            if self._is_served or self._count == 1:
                self._fail(self._slot, error)
            else:
                self._repeat_alone(error)

    def _advance(self) -> None:
        stepper = self._stepper
        while self._unbegun:
            self._slot = self._unbegun.popleft()
            stepper.begin(self._slot, self.episodes[self._slot])
            self._observed.append(self._slot)
        self._ask()
        self._listen()
        ask_at = time.monotonic() + _GATHER_SECONDS
        while self._answered:
            self._slot, choice = self._answered.popleft()
            if stepper.execute(self._slot, self.episodes[self._slot], choice):
                del self.episodes[self._slot]
            else:
                self._observed.append(self._slot)
            if self._is_served and 2 * len(self._observed) >= len(self.episodes) and time.monotonic() > ask_at:
                return

    def _ask(self) -> None:
        self._stepper.culprit = POLICY
        by_policy: defaultdict[PolicyClient, list[int]] = defaultdict(list)
        for slot in self._observed:
            by_policy[self.episodes[slot].receiver.policy].append(slot)
        self._observed = []
        for policy, slots in by_policy.items():
            observations = [self.episodes[slot].observation for slot in slots]
            try:
                self._questions += policy.ask(slots, observations)
            except Exception as error:
                if not self._is_served:
                    raise
                raise PolicyError(f"An observation cannot be sent to the policy: {describe(error)}.") from error

    def _listen(self) -> None:
        watchdog = self._stepper.watchdog
        if self._is_served and self._questions and not self._answered:
            watchdog.is_paused = True  # A silent replica is no reason to interrupt this worker.
            wait([question.reply for question in self._questions], _POLL_SECONDS, FIRST_COMPLETED)
            watchdog.beats += 1
            watchdog.is_paused = False
        questions, self._questions = self._questions, []
        for question in questions:
            if question.reply.done():
                self._take(question)
            elif question.replica and 0 < watchdog.seconds < time.monotonic() - question.asked_at:
                question.replica.restart()
                silence = f"did not answer within --step-timeout, {format_duration(watchdog.seconds)}"
                self._play_again(question.slots, PolicyReply([], {}, silence))
            else:
                self._questions.append(question)

    def _take(self, question: Question) -> None:
        reply = PolicyReply([], {}, "died", str(question.reply.exception()))
        if question.reply.exception() is None:
            reply = question.reply.result()
        if reply.trouble:
            self._play_again(question.slots, reply)
            return
        for subject, message in reply.warnings.items():
            self._stepper.warn(subject, message)
        choices: list[Any] = reply.choices
        if self._is_served:
            choices = copy.deepcopy(choices)  # Arrays arrive read-only, and environments may write to an action.
        self._answered.extend(zip(question.slots, choices, strict=True))

    def _play_again(self, slots: list[int], reply: PolicyReply) -> None:
        """The policy's state for these episodes is gone, or in doubt. They start afresh, and none has failed."""
        for slot in slots:
            episode = self.episodes[slot]
            episode.replies_lost += 1
            if reply.is_final or episode.replies_lost >= _MOST_REPLIES_LOST:
                raise reply.as_error(f"episode {episode.number}", _MOST_REPLIES_LOST)
            episode.forget()
            self._unbegun.append(slot)
        self._stepper.warn("replica", f"A replica of the policy {reply.trouble}. Its episodes were played again.")

    def _fail(self, slot: int, error: BaseException) -> None:
        episode = self.episodes.pop(slot)
        if self._stepper.fail(slot, episode, error):
            self.put(slot, episode)

    def _repeat_alone(self, error: BaseException) -> None:
        """Play a batch's episodes one by one, to find the one to blame."""
        stepper, episodes = self._stepper, sorted(self.episodes.values(), key=lambda episode: episode.number)
        self.abandon()
        stepper.envs.close_all()
        alone, went_well = PlayingSlots(stepper, 1, is_served=False), True
        for episode in episodes:
            episode.has_hung = isinstance(error, Hung)
            alone.put(0, episode)
            while alone.episodes and not stepper.should_abandon():
                alone.advance()
            went_well &= episode.buffer is not None and episode.buffer.complete is not None
            alone.abandon()
        if went_well:
            what = "hung"
            if not isinstance(error, Hung):
                what = f"raised {describe(error)}"
            stepper.warn(
                "batch",
                f"A batch of {len(episodes)} {what}, and its episodes went "
                "well one by one. If that keeps happening the run is slow: mend it, or lower --envs-per-worker.",
            )

    def abandon(self) -> None:
        """Give up the episodes in play."""
        for episode in self.episodes.values():
            episode.forget()
            episode.receiver.policy.forget()
        self.episodes.clear()
        self._unbegun.clear()
        self._answered.clear()
        self._observed, self._questions = [], []

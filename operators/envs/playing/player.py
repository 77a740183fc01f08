"""A worker's environments and its way to the policy, which last from piece to piece."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...capture.assembler import Warn
from ...capture.episode_buffer import BLOCK_BYTES
from ...storage import ScratchFolder
from ..policies.client import LocalClient, PolicyClient, Replica, ServedClient, kind_of
from ..policies.hosted import HostedPolicy
from ..policies.recipe import PolicyRecipe, Spaces
from ..policies.service import PolicyService
from ..policy import PolicyError
from ..recipe import AnyEnv
from ..watchdog import Watchdog
from .script import Receiver, TaskScript
from .separate_envs import USER_ERRORS
from .slots import PlayingSlots
from .stepping import Playing, Stepper


class PolicyClients:
    """A client for each pair of spaces that the tasks have: of `replicas`, or else of a policy that is made here."""

    def __init__(
        self, recipe: PolicyRecipe, replicas: Sequence[Replica], max_batch: int, watchdog: Watchdog, warn: Warn
    ) -> None:
        self._recipe, self._replicas, self._watchdog, self._warn = recipe, replicas, watchdog, warn
        self._clients: dict[str, PolicyClient] = {}
        self._scratch: ScratchFolder | None = None
        self._own_service: PolicyService | None = None
        if recipe.server and not replicas:
            self._own_service = PolicyService(recipe, max_batch)  # Its thread waits for the server while slots step.
            self._replicas = [self._own_service]

    def client(self, spaces: Spaces) -> PolicyClient:
        kind = kind_of(spaces)
        if kind not in self._clients:
            if self._replicas:
                self._clients[kind] = ServedClient(self._replicas, spaces)
            else:
                self._clients[kind] = LocalClient(self._host(spaces))
        return self._clients[kind]

    def _host(self, spaces: Spaces) -> HostedPolicy:
        self._scratch = self._scratch or ScratchFolder()
        self._watchdog.is_paused = True
        arguments = self._recipe.arguments(self._scratch)
        self._watchdog.is_paused = False
        return HostedPolicy(self._recipe.make(spaces, arguments), spaces, self._recipe.execute_steps, self._warn)

    def close(self) -> None:
        if self._own_service:
            self._own_service.close()
        if self._scratch:
            self._scratch.remove()


class Player:
    """Plays the episodes that receivers ask for, on separate environments. Those of several may be in play at once."""

    def __init__(
        self, policies: PolicyClients, width: int, watchdog: Watchdog, warn: Warn, should_abandon: Callable[[], bool]
    ) -> None:
        self.width = width
        self._policies = policies
        self._stepper = Stepper(watchdog, warn, should_abandon)
        self._slots: PlayingSlots | None = None

    @property
    def block_bytes(self) -> int:
        return self._stepper.block_bytes

    def prepare(self, script: TaskScript) -> tuple[AnyEnv, PolicyClient]:
        """Make a task's environment and policy, before any episode can be blamed. The first policy settles `width`."""
        slot = 0
        if self._slots:
            slot = self._slots.free_slots()[0]
        env = self._stepper.envs.env(slot, script)
        client = self._policies.client((env.observation_space, env.action_space))
        if self._slots is None:
            if isinstance(client, LocalClient) and not client.hosted.is_batched:
                self.width = 1
            self._slots = PlayingSlots(self._stepper, self.width, is_served=isinstance(client, ServedClient))
            self._stepper.block_bytes = max(2**16, min(BLOCK_BYTES, 16 * BLOCK_BYTES // self.width))
        return env, client

    def play(self, receiver: Receiver) -> None:
        """Play until a slot is free and the receiver has no episode for it. The other slots stay in play."""
        client, slots = receiver.policy, self._slots
        assert slots is not None
        is_plain = isinstance(client, LocalClient) and not (client.hosted.is_batched or client.hosted.execute_steps)
        if is_plain and self.width == 1:
            for number in iter(receiver.next_number, None):
                self._play_through(Playing(receiver, number))
            return
        while not self._stepper.should_abandon() and slots.fill(receiver):
            slots.advance()

    def _play_through(self, episode: Playing) -> None:
        client = episode.receiver.policy
        assert isinstance(client, LocalClient)
        try:
            self._stepper.play_through(episode, client.hosted.policy)
        except PolicyError:
            raise
        except USER_ERRORS as error:
            if self._stepper.fail(0, episode, error):
                self._play_through(episode)

    def in_play(self) -> set[Receiver]:
        """The receivers that have an unfinished episode."""
        if self._slots is None:
            return set()
        return {episode.receiver for episode in self._slots.episodes.values()}

    def finish_one(self) -> None:
        """Begin nothing new, and play on until one more receiver has all its episodes."""
        count = len(self.in_play())
        while self._slots and 0 < count == len(self.in_play()) and not self._stepper.should_abandon():
            self._slots.advance()

    def abandon(self) -> None:
        if self._slots:
            self._slots.abandon()

    def close(self) -> None:
        self._stepper.envs.close_all()
        self._policies.close()

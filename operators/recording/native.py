"""What a recorder is to libraries that take nothing but their own kind of environment."""

from __future__ import annotations

from typing import Any, Self


def controls(*names: str) -> list[property]:
    """Attributes of a `NativeRecorder` that are those of the recorder behind it."""

    def control(name: str) -> property:
        return property(
            lambda self: getattr(self._recorder, name), lambda self, value: setattr(self._recorder, name, value)
        )

    return list(map(control, names))


class NativeRecorder:
    """Goes before a library's wrapper class among the bases, and gives it the controls of the recorder behind it.

    That recorder sees the library's environment through an adapter, whose `result` is what the library expects.
    """

    instruction, flush, stats = controls("instruction", "flush", "stats")

    def __init__(self, recorder: Any, env: Any) -> None:
        self._recorder, self._adapter = recorder, recorder.env
        super().__init__(env)  # type: ignore[call-arg]

    def _step(self, actions: Any) -> Any:
        self._recorder.step(actions)
        return self._adapter.result

    def close(self) -> None:
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

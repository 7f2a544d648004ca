"""Takes over the decode steps of transformers' `generate`, whose own loop still runs.

generate --> _get_stopping_criteria    ours adds a Session to them, which lasts as long as the call
   loop  --> model.__call__(...)       the session's step, or else the model's own
         --> logits processors, sampling
         --> stopping criteria         the session starts the next step, before the host waits
"""

import sys
import threading
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from tightbit._models.blocks.decoder_layer import looks_like_decoder_layer
from tightbit._models.blocks.override import Override
from tightbit._models.blocks.probe import Refusal, require
from tightbit._models.decoding.graphs import GraphSteps
from tightbit._models.decoding.inputs import Inputs
from tightbit._models.decoding.proof import Proof
from tightbit._models.decoding.steps import EagerSteps, Steps
from tightbit._models.decoding.weights import Weights

_CALL = "__call__"
"""`model(...)` never looks for it in the instance, but that loop does."""
_LOOP = ("transformers.generation.utils", "_sample")
_CALLED_IN_LOOP = ("logits_processor", "stopping_criteria", "streamer")
_METHODS_IN_LOOP = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def can_generate(module: Module) -> bool:
    has_method = hasattr(type(module), DecodingHook.METHOD)
    return has_method and any(map(looks_like_decoder_layer, module.modules()))


class DecodingHook(Override):
    METHOD = "_get_stopping_criteria"

    __slots__ = ("_lock", "_proof", "_sessions", "_thread")

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._proof: Proof | None = None
        self._lock = threading.RLock()
        self._sessions = 0
        self._thread = threading.local()

    @classmethod
    def uninstall(cls, module: Module) -> None:
        """A kept traceback keeps the session of a call that was interrupted."""
        super().uninstall(module)
        if isinstance(getattr(vars(module).get(_CALL), "__self__", None), cls):
            del vars(module)[_CALL]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module()
        criteria = getattr(type(model), self.METHOD)(model, *args, **kwargs)
        if is_compiling():
            return criteria
        session = Session(self, criteria.max_length)
        alive = [each for each in vars(self._thread).get("sessions", ()) if each() is not None]
        self._thread.sessions = [weakref.ref(session), *alive]
        with self._lock:
            self._sessions += 1
            vars(model).setdefault(_CALL, self.step)
        weakref.finalize(session, self._end_session)
        return type(criteria)([*criteria, session])

    def _end_session(self) -> None:
        with self._lock, suppress(ReferenceError):
            self._sessions -= 1
            if self._sessions == 0 and vars(self.module()).get(_CALL) == self.step:
                del vars(self.module())[_CALL]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module()
        if not is_compiling() and not args:
            # A streamer, for one, may itself call `generate`.
            session = next(
                filter(None, (each() for each in vars(self._thread).get("sessions", ()))), None
            )
            if (
                session is not None
                and (output := session.step(kwargs, sys._getframe(1))) is not None
            ):
                return output
        return type(model).__call__(model, *args, **kwargs)

    def proof_for(self, inputs: Inputs) -> Proof:
        model, proof = self.module(), self._proof
        if proof is None or not proof.covers(model, inputs):
            self._proof = None
            self._proof = proof = Proof(model, inputs)
        return proof

    def check(self) -> None:
        """Refuses if the steps of a plain call of `generate` would."""
        model = self.module()
        require(model.device.type in ("cpu", "cuda"), "its weights cannot be run")
        with torch.no_grad():
            proof = self.proof_for(Inputs.example(model))
        Weights(model, proof.like.device)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        restore, arguments, *rest = super().reduce(protocol)
        if rest and isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name != _CALL}
        return restore, arguments, *rest


class Session:
    """One call of `generate`. As a stopping criterion, it never stops anything."""

    def __init__(self, hook: DecodingHook, max_length: int | None) -> None:
        self._hook, self._max_length = hook, max_length
        self._steps: Steps | None = None
        self._tokens = 0
        self._has_refused = False
        self._user_code: bool | None = None

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        self._tokens = input_ids.shape[1]
        if self._steps is not None and self._steps_left() > 0:
            self._steps.look_ahead(input_ids)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def _steps_left(self) -> int:
        return 2**31 if self._max_length is None else self._max_length - self._tokens

    def step(self, arguments: dict[str, Any], caller: FrameType) -> Any:
        """None leaves this step to the model, and all after it unless it is of the prompt."""
        if self._has_refused or self._tokens == 0:
            return None
        try:
            inputs = Inputs.of(arguments)
            if self._steps is None or self._steps.is_full():
                self._steps = None
                kind = GraphSteps if inputs.ids.is_cuda else EagerSteps
                proof = self._hook.proof_for(inputs)
                self._steps = kind(self._hook.module(), proof, inputs, max(self._steps_left(), 1))
            if self._user_code is None:
                self._user_code = self._finds_user_code(caller)
            return self._steps.step(inputs, self._user_code)
        except Refusal:
            self._steps, self._has_refused = None, True
            return None

    def _finds_user_code(self, loop: FrameType) -> bool:
        """Whether any may run between two steps. In a loop that is not known, it may."""
        if (loop.f_globals.get("__name__"), loop.f_code.co_name) != _LOOP:
            return True
        processors, criteria, streamer = (loop.f_locals.get(name, self) for name in _CALLED_IN_LOOP)
        if streamer is not None or not all(
            isinstance(each, list) for each in (processors, criteria)
        ):
            return True
        model = self._hook.module()
        methods = [getattr(model, name, None) for name in _METHODS_IN_LOOP]
        objects = [each for each in (*processors, *criteria) if each is not self]
        return not all(
            str(getattr(each, "__module__", "")).startswith("transformers.")
            for each in methods + objects
        ) or any(callable(value) for each in objects for value in vars(each).values())

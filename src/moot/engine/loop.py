"""Plans, launches and records steps, with one always in flight. Single-threaded."""

import logging
from dataclasses import dataclass, field

from moot.core.errors import EngineError
from moot.core.plan import Outcome
from moot.core.request import FinishReason, Listener, Logprobs, Output, Request
from moot.runner.step import Runner, StepInFlight
from moot.scheduler import Scheduler, Sequence

log = logging.getLogger("moot")

NO_TOKEN = (
    "the model's logits are not finite, or no token is allowed; "
    "check the checkpoint's weights, and use --dtype bfloat16 if the model runs in float16"
)


@dataclass
class Job:
    sequence: Sequence
    listener: Listener
    stop_tokens: frozenset[int]
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._jobs: dict[Request, Job] = {}
        self._in_flight: StepInFlight | None = None

    @property
    def idle(self) -> bool:
        return not self._jobs and self._in_flight is None

    def add(self, job: Job) -> None:
        self._jobs[job.sequence.request] = job
        self._scheduler.add(job.sequence)

    def remove(self, request: Request, *, tainted: bool = False) -> None:
        if job := self._jobs.pop(request, None):
            self._scheduler.remove(job.sequence, tainted=tainted)

    def step(self) -> None:
        """Queue a forward pass before looking at the last one's tokens, so that the device never waits.

        Only the sampler needs the host to have seen them, because they decide the masks.
        """
        if self._in_flight and self._in_flight.ready:
            self._record()
        plan = self._scheduler.plan()
        parts = self._runner.forward(plan)
        self._record()
        if plan:
            self._in_flight = self._runner.sample(parts, self._mask)

    def fail_all(self, error: EngineError) -> None:
        while self._jobs:
            _tell(self._jobs.popitem()[1], error)

    def _record(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        for outcome in in_flight.outcomes() if in_flight else ():
            if job := self._jobs.get(outcome.work.request):  # else it ended while this step ran
                self._record_outcome(job, outcome)

    def _record_outcome(self, job: Job, outcome: Outcome) -> None:
        sequence, request, token = job.sequence, outcome.work.request, outcome.token
        if outcome.work.scores_prompt:
            job.prompt_logprobs[outcome.work.position :] = outcome.prompt_logprobs
        if token is None:
            return
        if token < 0:
            self._fail(job, NO_TOKEN, tainted=True)
            return
        if request.constraint:
            try:
                request.constraint.advance(token)
            except Exception as error:
                self._fail(job, f"the reply's grammar failed: {error}")
                return
        sequence.tokens.append(token)
        reason: FinishReason | None = None
        if token in job.stop_tokens:
            reason = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            reason = "length"
        if reason:
            self.remove(request)
        prompt_logprobs = job.prompt_logprobs if outcome.work.scores_prompt else None
        if not _tell(job, Output(token, reason, outcome.logprobs, sequence.num_cached or 0, prompt_logprobs)):
            self.remove(request)

    def _mask(self, request: Request) -> bytes | None:
        if request.constraint is None or request not in self._jobs:
            return None
        try:
            return request.constraint.mask()
        except Exception as error:
            self._fail(self._jobs[request], f"the reply's grammar failed: {error}")
            return None

    def _fail(self, job: Job, message: str, *, tainted: bool = False) -> None:
        self.remove(job.sequence.request, tainted=tainted)
        _tell(job, EngineError(message))


def _tell(job: Job, news: Output | EngineError) -> bool:
    """False if the listener is broken, which must not disturb other requests."""
    try:
        job.listener(news)
    except Exception:
        log.exception("dropping a request whose listener failed")
        return False
    return True

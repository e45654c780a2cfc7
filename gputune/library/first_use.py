"""Every kernel is loaded here, and on a GPU none is let through before it has passed on that model."""

import random
import warnings
from collections.abc import Callable, Iterable

from gputune.backend.gpu import Gpu, trial_failures
from gputune.backend.host.device import HostDevice
from gputune.core.digest import digest_of
from gputune.core.errors import Error
from gputune.core.kernel import Launcher
from gputune.core.space import Config, config_key
from gputune.core.trial import MEASURED, UNCHECKED, Failure, TrialError
from gputune.core.versions import hashed_part
from gputune.library.checks.generated import generated_probes
from gputune.library.checks.on_gpu import run_probe
from gputune.library.checks.own import check_own
from gputune.library.checks.probe import operator_probes
from gputune.library.checks.verdicts import PASSED, REPORT, Verdicts, code_digest
from gputune.library.constant_memory import for_each_stream
from gputune.library.lookup import Catalog, Match, Stored
from gputune.plan.plan import Signature
from gputune.runner.user_checks import witnesses_in
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.tunable import Tunable
from gputune.templates.user import UserKernel

ITS_OWN_FAULT = (Failure.COMPILE, Failure.LAUNCH)
MOST_DRAWN = 16


class CheckWarning(UserWarning):
    """A kernel is wrong on this GPU, and another took its place; or there is nothing to check it against."""


class Gate:
    """`gpu` is None offline. A model's generated kernels have no tunable."""

    def __init__(self, catalog: Catalog, gpu: Gpu | None, may_compile: bool) -> None:
        self._catalog = catalog
        self._gpu = gpu
        self._may_compile = may_compile
        self._verdicts = Verdicts(gpu) if gpu else None

    def known_fault(self, tunable: Tunable | None, match: Match) -> str | None:
        verdict = self._known(tunable, match)
        return None if verdict == PASSED else verdict

    def first_sound(
        self, name: str, tunable: Tunable | None, matches: Iterable[Match], signature: Signature | None = None
    ) -> tuple[Match, Launcher]:
        failures, here = [], self._catalog.device or "the CPU"
        report = "" if isinstance(tunable, UserKernel) else f" {REPORT}"
        for match in matches:
            if not (verdict := self._known(tunable, match)) or verdict == PASSED:
                try:
                    launcher = self._load(match)
                except TrialError as error:
                    if not self._gpu or not isinstance(tunable, BuiltInKernel) or error.failure not in ITS_OWN_FAULT:
                        raise Error(f"the kernel {match._kernel.launches[-1].entry} does not load: {error}") from error
                    verdict = f"it does not load: {error}"
                verdict = verdict or self._checked(name, tunable, match, launcher, signature)
            if verdict == PASSED:
                break
            failures.append(f"with {match.config}: {verdict}" if match.config else verdict)
        else:
            more = "" if self._may_compile else " Without compile=False, gputune would try further kernels."
            raise Error(f"no kernel is left for {name} that is right on {here} ({'; '.join(failures)}).{more}{report}")
        if failures:
            message = f"{name} is wrong on {here} ({'; '.join(failures)}), so it runs with {match.config}.{report}"
            warnings.warn(message, CheckWarning, stacklevel=5)
        return match, launcher

    def _known(self, tunable: Tunable | None, match: Match) -> str | None:
        if tunable and (fault := self._catalog.recorded_fault(tunable, match)):
            return fault
        if self._verdicts is None or match.evidence == MEASURED:  # which only a match from this model of GPU is
            return PASSED
        return self._verdicts.known(self._key(tunable, match))

    def _checked(
        self, name: str, tunable: Tunable | None, match: Match, launcher: Launcher, signature: Signature | None
    ) -> str:
        assert self._verdicts
        if check := self._check(tunable, match, launcher, signature):
            return self._verdicts.reach(self._key(tunable, match), name, check)
        cause = "its export holds no right outputs; export the model again"
        if tunable:
            cause = "its files hold no reference; tune it there, or pass the kernel itself and allow compiling"
        elif signature and self._may_compile:
            cause = "it gives nothing but NaN for the inputs that were tried"
        message = f"{name} runs unchecked on {self._catalog.device}, as {cause}"
        warnings.warn(message, CheckWarning, stacklevel=6)
        return PASSED

    def _check(
        self, tunable: Tunable | None, match: Match, launcher: Launcher, signature: Signature | None
    ) -> Callable[[], object] | None:
        gpu, kernel = self._gpu, match._kernel
        assert gpu
        if isinstance(tunable, UserKernel):
            if isinstance(tunable.template, Stored) or not self._may_compile:
                return None
            return lambda: check_own(gpu, tunable, match.config, kernel, launcher, self._peers(tunable))
        probes = match._entry.probes if match._entry else ()
        if isinstance(tunable, BuiltInKernel):
            probes = operator_probes(tunable, match.config)  # those of an export, with more of the outputs
        elif signature and not probes and self._may_compile:
            probes = generated_probes(kernel, signature)

        def check() -> None:
            for probe in probes:
                run_probe(gpu, kernel, launcher, probe)

        return check if probes else None

    def _load(self, match: Match) -> Launcher:
        kernel, gpu = match._kernel, self._gpu
        if gpu is None:
            if not self._may_compile:
                raise Error("compile=False needs a GPU: offline, kernels have to be built with the host compiler")
            return HostDevice().load(kernel)
        # A new thread starts on GPU 0, and a module belongs to the GPU that was current when it loaded.
        with trial_failures(), gpu.cupy.cuda.Device(gpu.info.index):
            launcher = gpu.load_image(kernel, match._cubin) if match._cubin else gpu.load(kernel)
            return for_each_stream(gpu, kernel, match._cubin, launcher) if kernel.uploading else launcher

    def _peers(self, tunable: UserKernel) -> list[Config]:
        """The configs that stand in for a reference: the winner, and those that agreed with it when it was tuned.

        Where none is recorded, the runners-up and the default take their place. A winner that nothing has checked gets
        others too, until two can outvote it.
        """
        if tunable.has_reference or isinstance(tunable.template, Stored) or not self._may_compile:
            return []
        if (winner := self._catalog.find(tunable)) is None or winner._entry is None:
            return []
        others = witnesses_in(winner._entry.check) or [*winner._entry.runners_up, tunable.default()]
        peers = [config for config in (winner.config, *others) if config in tunable.space()]
        if winner._entry.check.startswith(UNCHECKED):
            for config in map(tunable.space().sample, [random.Random(0)] * MOST_DRAWN):
                if config is not None and config not in peers and len(set(map(config_key, peers))) < 3:
                    peers.append(config)
        return peers

    def _key(self, tunable: Tunable | None, match: Match) -> str:
        """Mending a user's reference overturns a verdict too, and so do other configs to compare with."""
        digest = code_digest(match._kernel, match._cubin)
        if not isinstance(tunable, UserKernel):
            return digest
        version = tunable.template.version if isinstance(tunable.template, Stored) else tunable.fingerprint
        return digest_of((digest, hashed_part(version), *map(config_key, self._peers(tunable))), 32)

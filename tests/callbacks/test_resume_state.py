"""Everything that a fit keeps is resumed exactly, without anyone listing it."""

import ast
from functools import partial
from pathlib import Path

import fastai
import pytest
import torch
from fastai.text.all import AWD_LSTM, ModelResetter, RNNCallback, RNNRegularizer, get_language_model
from fastai.vision import all as fa
from fastai.vision import gan
from processes import in_child
from resuming import Crash, crash, outcome, saver, working_in
from torch import nn

from fastai_memsafe import SafeDL
from fastai_memsafe.callbacks.learner_state import BYSTANDERS

# Some of fastai's own callbacks set off its warning of shadowed attributes.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:You are shadowing")


def loaders(x, y):
    rows = list(zip(x, y, strict=True))
    return fa.DataLoaders(SafeDL(rows[:20], 4, True, 0), SafeDL(rows[20:], 4, False, 0), device="cpu")


def classifier(*cbs, **kwargs):
    """Five batches in an epoch."""
    dls = loaders(torch.rand(28, 1, 4, 4), torch.arange(28) % 2)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 2)
    return fa.Learner(dls, nn.Sequential(*layers), fa.CrossEntropyLossFlat(), cbs=list(cbs), **kwargs)


class CpuHalf(fa.NonNativeMixedPrecision):
    def before_fit(self):
        for dl in self.dls.loaders:  # fastai only asks for the name of the device.
            dl.device = None
        self.learn.dls._device = torch.device("cuda")
        super().before_fit()
        self.learn.dls._device = torch.device("cpu")


def half(**kwargs):
    return classifier(fa.ModelToHalf(), CpuHalf(max_loss_scale=128, scale_wait=3, **kwargs))


def adversarial(switcher, *cbs, **kwargs):
    generator, critic = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Sequential(nn.Linear(3, 1), nn.Dropout())
    dls = loaders(torch.rand(28, 2), torch.rand(28, 3))
    return gan.GANLearner.wgan(dls, generator, critic, switcher=switcher, cbs=list(cbs), **kwargs)


def language_model():
    config = {**fastai.text.all.awd_lstm_lm_config, "emb_sz": 4, "n_hid": 4, "n_layers": 2}
    dls, model = loaders(*torch.randint(9, (2, 28, 3))), get_language_model(AWD_LSTM, 9, config)
    return fa.Learner(dls, model, fa.CrossEntropyLossFlat(), cbs=[ModelResetter(), RNNCallback(), RNNRegularizer(2, 1)])


class Remembering(nn.Linear):
    hidden = 0

    def forward(self, x):
        output = super().forward(x) + self.hidden / 2
        self.hidden = output.detach()
        return output


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 1, dtype=torch.cfloat))

    def forward(self, x):
        return (x.cfloat() @ self.weight).abs()


def regression(model, **kwargs):
    return fa.Learner(loaders(torch.rand(28, 2), torch.rand(28, 1)), model, nn.MSELoss(), **kwargs)


class LessDropout(fa.Callback):
    def before_epoch(self):
        if self.epoch == 0:
            self.learn.model[3].p = 0.0


class Moving(fa.Callback):
    """Validates with a moving average of the weights."""

    def before_fit(self):
        self.average = [p.detach().clone() for p in self.learn.model.parameters()]

    def after_step(self):
        for average, p in zip(self.average, self.learn.model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.1)

    def before_validate(self):
        for average, p in zip(self.average, self.learn.model.parameters(), strict=True):
            other = p.detach().clone()
            p.data.copy_(average)
            average.copy_(other)

    after_validate = before_validate


class SavedAverage(Moving):
    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Stochastic(fa.Callback):
    """Makes its average in mid-fit, and ends the fit on it."""

    swa = None

    def after_epoch(self):
        self.swa = self.swa or torch.optim.swa_utils.AveragedModel(self.learn.model)
        self.swa.update_parameters(self.learn.model)

    def after_fit(self):
        self.learn.model.load_state_dict(self.swa.module.state_dict())


class NewTransform(fa.Callback):
    """Puts a function in place, which no checkpoint can hold."""

    def before_epoch(self):
        if self.epoch == 0:
            self.learn.dls.train.after_batch.add(fa.ItemTransform(lambda batch: (batch[0] * 2, batch[1])))


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("bank", torch.zeros(1, 1))

    def forward(self, x):
        output = super().forward(x)
        self.bank = torch.cat([self.bank, output.detach()])
        return output - self.bank.mean()


# The names of what each one shows to resume exactly
EXACT = {
    "Learner Optimizer TrainEvalCallback Recorder ParamScheduler CastToTensor": classifier,
    "ModelToHalf NonNativeMixedPrecision": half,
    "flat_master": partial(half, flat_master=True),
    "GANLearner GANTrainer FixedGANSwitcher": lambda: adversarial(gan.FixedGANSwitcher(3, 2), switch_eval=True),
    "AdaptiveGANSwitcher GANDiscriminativeLR": lambda: adversarial(
        gan.AdaptiveGANSwitcher(0), gan.GANDiscriminativeLR()
    ),
    "ModelResetter RNNCallback RNNRegularizer": language_model,
    "MixHandler MixUp GradientAccumulation": lambda: classifier(fa.MixUp(), fa.GradientAccumulation(12)),
    "CutMix GradientClip BnFreeze": lambda: classifier(fa.CutMix(), fa.GradientClip(0.1), fa.BnFreeze()),
    "Lookahead TerminateOnNaNCallback": lambda: classifier(fa.TerminateOnNaNCallback(), opt_func=fa.ranger),
    "OptimWrapper": lambda: classifier(opt_func=partial(fa.OptimWrapper, opt=torch.optim.AdamW)),
    "hidden_state": lambda: regression(Remembering(2, 1)),
    "complex_weights": lambda: regression(Complex(), opt_func=partial(fa.OptimWrapper, opt=torch.optim.Adam)),
    "an_earlier_before_epoch": lambda: classifier(LessDropout(), NewTransform()),
    "unlisted_averages": lambda: classifier(Moving(), Stochastic()),
    "a_growing_buffer": lambda: regression(Growing()),
    "ActivationStats CollectDataCallback": lambda: classifier(fa.ActivationStats(), fa.CollectDataCallback()),
}
EXACT_IN_TEST_RESUME = {
    *("MixedPrecision", "TrackerCallback", "EarlyStoppingCallback", "SaveModelCallback", "ReduceLROnPlateau"),
}
STATELESS = {
    *("ChannelsLast", "MCDropoutCallback", "ShortEpochCallback", "SkipToEpoch", "HookCallback"),
    *("TabularLearner", "TextLearner", "LMLearner"),  # They add methods, and the callbacks above.
    *("LRFinder", "GatherPredsCallback", "CaptumInterpretation"),  # They never run in a real fit.
    *("TensorBoardCallback", "TensorBoardProjectorCallback"),
}


def test_every_class_that_fastai_ships_is_accounted_for():
    bases = {}
    for file in Path(fastai.__file__).parent.rglob("*.py"):
        for line in file.read_text().splitlines():
            if line.startswith("class ") and "(" in line and ")" in line:
                (node,) = ast.parse(line[: line.index(")") + 1] + ": ...").body
                bases[node.name] = {ast.unparse(base) for base in node.bases}
    shipped = {"Callback", "Learner", "_BaseOptimizer"}
    while more := {name for name in bases.keys() - shipped if bases[name] & shipped}:
        shipped |= more
    known = {name for names in EXACT for name in names.split()} | EXACT_IN_TEST_RESUME | STATELESS | BYSTANDERS
    assert len(shipped) > 45 and shipped - known == {"Callback", "_BaseOptimizer"}


def train(watch, build, **options):
    fa.set_seed(0)
    learn = build().remove_cb(fa.ProgressCallback)
    # This one fails on the numpy rates of a schedule.
    fit = learn.fit if any(isinstance(cb, gan.GANDiscriminativeLR) for cb in learn.cbs) else learn.fit_one_cycle
    fit(3, 0.01, cbs=[saver(**{"every_batches": 4, **options}), watch])
    return outcome(learn)


def assert_ends_as_unbroken(build, at, steps, **options):
    resumed = train(watch := Crash(), build, **options)
    assert watch.trained == (at, steps)
    with working_in("unbroken"):
        assert resumed == train(Crash(), build, **options)


@pytest.mark.parametrize("names", EXACT)
def test_it_resumes_exactly(names):
    crash(train, 9, build=EXACT[names])
    assert_ends_as_unbroken(EXACT[names], (1, 3), 7)


def test_an_epoch_that_a_callback_cuts_short():
    build = lambda: classifier(fa.ShortEpochCallback(0.5, short_valid=False))  # noqa: E731
    with pytest.raises(InterruptedError):
        train(FailInValidation(1), build, every_batches=99)
    assert_ends_as_unbroken(build, (2, 0), 4)


class FailInValidation(Crash):
    def __init__(self, epoch, error=InterruptedError):
        super().__init__()
        self.failure = epoch, error

    def __call__(self, event_name):
        if event_name == "after_pred" and not self.learn.training and self.learn.epoch == self.failure[0]:
            raise self.failure[1]("validation failed")


@pytest.mark.slow
@pytest.mark.parametrize(("error", "every"), [(InterruptedError, {}), (SystemExit, {"every_epochs": 1})])
def test_a_failed_validation_keeps_its_epoch_and_not_the_weights_swapped_in_for_it(error, every):
    build = lambda: classifier(SavedAverage())  # noqa: E731
    with pytest.raises(error):  # After SystemExit, as after a kill, nothing more is saved.
        train(FailInValidation(1, error), build, every_batches=99, **every)
    assert_ends_as_unbroken(build, (2, 0), 5)


def test_a_leak_is_left_out_and_named(capsys):
    class Leak(fa.Callback):
        def before_fit(self):
            self.kept, self.count = [], 0

        def after_step(self):
            self.kept.append(torch.empty(2**23))
            self.count += 1

    crash(train, 5, build=lambda: classifier(Leak()))
    assert "starts without: Leak.kept." in capsys.readouterr().out
    leak = Leak()
    train(Crash(), lambda: classifier(leak))
    assert (leak.count, len(leak.kept)) == (15, 11)


@pytest.mark.slow
def test_a_resume_and_a_finished_fit_leave_the_files_of_earlier_epochs_alone():
    class Snapshots(fa.Callback):
        def before_epoch(self):
            Path(f"start of {self.epoch}.txt").write_text(str(self.learn.model[0].bias.tolist()))

    def files():
        return {path.name: path.read_text() for path in Path().glob("*.txt")}

    build = lambda: classifier(Snapshots(), fa.MixUp())  # noqa: E731
    crash(train, 9, build=build)
    assert_ends_as_unbroken(build, (1, 3), 7)
    watch = Crash()
    counts = in_child(lambda: train(watch, build) and (watch.trained, watch.checked))
    with working_in("unbroken"):
        unbroken = files()
    assert counts == ((None, 0), 4) and files() == unbroken and len(set(unbroken.values())) == 3


@pytest.mark.slow
def test_a_fit_ends_on_its_own_best_model_whatever_has_been_written_to_its_file():
    build = lambda: classifier(fa.SaveModelCallback(min_delta=9))  # noqa: E731
    crash(train, 9, build=build)
    classifier().save("model", with_opt=False)
    assert_ends_as_unbroken(build, (1, 3), 7)


@pytest.mark.slow
def test_an_exception_in_after_epoch_saves_the_state_from_before_it():
    class Upload(Crash):
        order = 99

        def __call__(self, event_name):
            if event_name == "after_epoch" and self.learn.epoch == 1:
                raise ConnectionError("the logger is away")

    build = lambda: classifier(Stochastic())  # noqa: E731
    with pytest.raises(ConnectionError):
        train(Upload(), build, every_batches=99)
    assert_ends_as_unbroken(build, (2, 0), 5)

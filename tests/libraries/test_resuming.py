"""The callbacks, stopped at every step. tests/cluster has them under a real requeue."""

import textwrap

import pytest

from support.libraries import run_forced

pytestmark = pytest.mark.slow
# A case defines train(folder), which returns the model.
PRELUDE = """
    import logging, pathlib, warnings
    import torch
    from torch import nn
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from hpcdl.runtime.training import preemption, resuming

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.update(HPCDL_WARNING_FILE=os.path.abspath("warning"))

    def as_a_new_process():
        preemption._notice = preemption._Notice()
        resuming._claimed.clear()

    def runs_to_the_same_weights(train, folder):
        as_a_new_process()
        unbroken = train(f"{folder}-unbroken").state_dict()
        warn = register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        for runs in range(1, 50):
            as_a_new_process()
            try:
                weights = train(folder).state_dict()
                break
            except SystemExit as stop:
                assert stop.code == 0
        warn.remove()
        torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)
        return runs
"""


def run(size, program):
    return run_forced(size, textwrap.dedent(PRELUDE) + textwrap.dedent(program))


@pytest.mark.parametrize(("size", "package"), [(1, "pytorch_lightning"), (2, "lightning.pytorch")])
def test_lightning(size, package):
    program = f"""
        import {package} as lightning
        from {package}.plugins.environments import LightningEnvironment
        from torch.utils.data import DataLoader
        from hpcdl.lightning import RequeueCallback

        class Noisy(list):
            def __getitem__(self, index):
                return super().__getitem__(index) + torch.randn(1) + np.random.rand()

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.arange(20.0).view(5, 4) / 20 + RANK)

        class Stateful:
            position = 0

            def __len__(self):
                return 3

            def __iter__(self):
                while True:
                    self.position += 1 + RANK
                    yield torch.full((2, 4), self.position / 10)

            def state_dict(self):
                return {{"position": self.position}}

            def load_state_dict(self, state):
                self.position = state["position"]

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

            def training_step(self, batch):
                return self.layers(batch).square().mean()

            def validation_step(self, batch):
                self.log("never better", torch.rand(1) + self.current_epoch, sync_dist=True)

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                scheduler = {{"scheduler": plateau, "monitor": "never better"}}
                return {{"optimizer": optimizer, "lr_scheduler": scheduler}}

        def train(folder, loader=None, workers=0, every=None, **options):
            lightning.seed_everything(0)
            rows, model = Noisy(torch.randn(10 * SIZE, 4)), Model()
            trainer = lightning.Trainer(
                devices=SIZE, default_root_dir=folder, max_epochs=3, logger=False,
                callbacks=[RequeueCallback(every)], plugins=LightningEnvironment(),
                enable_progress_bar=False, enable_model_summary=False, **options,
            )
            shuffled = DataLoader(rows, 2, shuffle=True, num_workers=workers)
            trainer.fit(model, loader() if loader else shuffled, DataLoader(rows, 5))
            os.environ["WORLD_SIZE"] = str(SIZE)  # which Lightning deletes
            return model

        cases = {{
            "validates": {{"val_check_interval": 2}},
            "accumulates": {{"accumulate_grad_batches": 2, "workers": 1}},
            "streams": {{"loader": lambda: DataLoader(Stream()), "accumulate_grad_batches": 3}},
            "stateful": {{"loader": Stateful, "accumulate_grad_batches": 2}},
        }}
        for name, options in cases.items():
            report(runs_to_the_same_weights(lambda folder: train(folder, **options), name))
        with raises(ValueError, "second training in"):
            train("stateful", **cases["stateful"])
        as_a_new_process()
        train("periodic", every=4)
        report([each.name.rpartition("-")[2] for each in pathlib.Path("periodic").glob("requeue*")])
    """
    assert run(size, program).reports[0] == [15, 9, 6, 6, ["step=12.ckpt"]]


def test_trainer():
    program = """
        import transformers
        from hpcdl.transformers import RequeueCallback

        class Model(nn.Sequential):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        def trainer_for(folder, callbacks, **options):
            transformers.set_seed(0)
            rows = [{"x": row, "labels": row[:1]} for row in torch.randn(20, 4)]
            arguments = transformers.TrainingArguments(
                folder, num_train_epochs=2, per_device_train_batch_size=2, learning_rate=0.1,
                gradient_accumulation_steps=2, disable_tqdm=True, eval_strategy="epoch",
                save_total_limit=1, **options,
            )
            model = Model(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
            return transformers.Trainer(model, arguments, None, rows, rows, callbacks=callbacks)

        def train(folder):
            trainer = trainer_for(folder, [RequeueCallback()])
            trainer.train()
            return trainer.model

        report(runs_to_the_same_weights(train, "trained"))
        with raises(ValueError, "second training in"):
            train("trained")
        with raises(ValueError, "save_only_model"):
            trainer_for("other", [RequeueCallback()], save_only_model=True)
        late = trainer_for("other", [])
        late.add_callback(RequeueCallback())
        with raises(ValueError, "added later"):
            late.train()

        del os.environ["HPCDL_WARNING_FILE"]
        preemption._notice.agreed = True
        train("trained")  # another job neither stops nor resumes
    """
    job = run(2, program)
    assert job.results == [6, 6] and job.output.count("hpcdl: resuming from") == 5

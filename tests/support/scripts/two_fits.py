import lightning as L
from parts import DOUBLE, Classifier, Killer, keep, loader, metrics

L.seed_everything(4)
first = L.Trainer(max_epochs=3, callbacks=[L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")], **DOUBLE)
first.fit(teacher := Classifier(0.3), loader(), loader(40, 1))
print("Between the fits.")
student = Classifier(0.01)
student.net[0].load_state_dict(
    Classifier.load_from_checkpoint(first.checkpoint_callback.best_model_path).net[0].state_dict()
)
student.net[3].bias.data += teacher.net[3].bias.float() * metrics(first)["val_loss"] // 0.01 / 100
second = L.Trainer(max_epochs=3, callbacks=[Killer()], **DOUBLE)
second.fit(student, loader(seed=5, size=24), loader(40, 1))
keep(second, student, first_step=first.global_step)

# AudioSet's balanced training set, attention for each class; under 30 minutes on two cores.
data:
  class_path: batchwell.datamodules.AudioSetDataModule
  init_args:
    batch_size: 128
model:
  class_path: batchwell.models.VideoClassifier
  init_args:
    encoder: attention
    dropout: 0.3
    mixup: 0.5
    optimizer: adamw
    learning_rate: 2.0e-3
    schedule: cosine
    weight_decay: 0.1
trainer:
  max_epochs: 12

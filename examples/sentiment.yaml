# A sentence classifier on CSV files that have the columns text and label.
data:
  class_path: SlotDataModule
  init_args:
    slots:
      text: {kind: text, split: words, lowercase: true, min_count: 2}
      label: {kind: category}
    train: train.csv
    val: val.csv
    test: test.csv
    batch_size: 100
model:
  class_path: SequenceClassifier
  init_args:
    input_slot: text
    dropout: 0.5
trainer:
  max_epochs: 3

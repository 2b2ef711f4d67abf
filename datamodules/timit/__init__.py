"""The TIMIT corpus: its folders, label files and standard splits."""

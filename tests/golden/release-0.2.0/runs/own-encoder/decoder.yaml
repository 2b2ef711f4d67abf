language_model: decoder/lm.arpa
lexicon: decoder/lexicon.txt
lm_weight: 2.0
insertion_bonus: 0.0
beam_size: 50
beam_symbols: 16
tuned_on:
  steps: 2
  splits:
  - 75491c605c7470c7acf3
  - 75491c605c7470c7acf3

"""The compiled kernels that find and apply splits, in reading order:

records.py             the records that kernels exchange
entries.py             sorts each column once
numeric_splits.py      finds the best threshold for each node and numeric feature
scans.py               scores the thresholds in one pass
categorical_splits.py  finds the best grouping for each node and categorical feature
criteria.py            entropy, Gini and squared error
ranking.py             ranks the features' candidate splits
partition.py           assigns rows to children, and reorders the sorted columns to match
"""

"""Clean a tag spreadsheet: find label errors, repair the unambiguous ones, and list the rest."""

from pathlib import Path

import pandas as pd

import entail_logic as el

DATA = Path(__file__).parent / "data"

tags = pd.read_csv(DATA / "tags.csv", index_col="id", dtype={"id": str})

# The sample is clean, so add three errors: two missing tags and one wrong tag.
noisy_tags = tags.copy()
noisy_tags.loc[tags.query("river == 1").index[0], "water"] = 0
noisy_tags.loc[tags.query("sky == 1").index[0], "outdoor"] = 0
noisy_tags.loc[tags.query("sea == 1").index[0], "indoor"] = 1

# No rules are given: the audit finds those that almost all rows obey.
suspects = el.audit(noisy_tags)
print(suspects.to_string(index=False))

# A row that one change repairs is unambiguous. The others need a review.
is_unambiguous = ~suspects["row"].duplicated(keep=False)
for cell in suspects[is_unambiguous].itertuples():
    noisy_tags.loc[cell.row, cell.label] = cell.proposed

noisy_tags.to_csv("clean_tags.csv")
suspects[~is_unambiguous].to_csv("to_review.csv", index=False)
error_count = (noisy_tags != tags).sum().sum()
print(f"Repaired {is_unambiguous.sum()} cells; {error_count} still differ from the truth.")

"""Draws each region's sales, from a CSV file, beside its target, from an Excel workbook."""

import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("sales.csv").groupby("region").amount.sum().rename("sales")
table = pd.read_excel("targets.xlsx", index_col="region").join(sales)
print(table)
table[["sales", "target"]].plot.bar(rot=0, title="Sales against target", ylabel="amount")
plt.show()

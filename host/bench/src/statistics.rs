//! Percentiles, and how far they can be trusted.

use serde::Serialize;

/// The normal distribution's bound for 95% confidence.
const Z: f64 = 1.96;

/// A percentile and its 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Estimate {
    pub(crate) value: f64,
    /// An end is `None` when there are too few samples to bound it.
    pub(crate) low: Option<f64>,
    pub(crate) high: Option<f64>,
}

/// Values in ascending order.
pub(crate) struct Sorted(pub(crate) Vec<f64>);

impl Sorted {
    pub(crate) fn new(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// By nearest rank. The interval is between the ranks that the binomial distribution gives, so
    /// it assumes nothing of the values but that they are independent.
    pub(crate) fn percentile(&self, share: f64) -> Estimate {
        let centre = self.0.len() as f64 * share;
        let spread = Z * (centre * (1.0 - share)).sqrt();
        let at = |rank: f64| self.0.get((rank as usize).checked_sub(1)?).copied();
        Estimate {
            value: at(centre.ceil()).unwrap_or(f64::NAN),
            low: at((centre - spread).floor()),
            high: at((centre + spread).ceil() + 1.0),
        }
    }

    pub(crate) fn median(&self) -> f64 {
        self.percentile(0.5).value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_samples_bound_the_median_and_not_the_99th_percentile() {
        let sorted = Sorted::new((1..=100).rev().map(f64::from));
        let parts = |share| {
            let Estimate { value, low, high } = sorted.percentile(share);
            (low, value, high)
        };
        assert_eq!(parts(0.5), (Some(40.0), 50.0, Some(61.0)));
        assert_eq!(parts(0.99), (Some(97.0), 99.0, None));
    }
}

//! Sizes and durations as people write them.

use std::time::Duration;

const UNITS: [&str; 5] = ["", "k", "m", "g", "t"];

/// `512M`, `1.5g`, `2 GiB` or a number of bytes. Every unit is a power of 1024, as in `docker run`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text.strip_prefix(number).unwrap_or_default();
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let unit = unit
        .strip_suffix('i')
        .filter(|prefix| !prefix.is_empty())
        .unwrap_or(unit);
    let power = UNITS.iter().position(|known| *known == unit);
    let bytes = power
        .zip(number.trim().parse::<f64>().ok())
        .map(|(p, n)| n * 1024f64.powi(p as i32));
    match bytes {
        Some(bytes) if bytes >= f64::from(1 << 20) => Ok(bytes as u64),
        _ => Err("expected a size of at least 1M, such as 512M or 2G".into()),
    }
}

/// `30s`, `1m30s`, `250ms` or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let positive = parsed.filter(|duration| !duration.is_zero());
    positive.ok_or_else(|| "expected a time above zero, such as 30s, 5m or 250ms".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_common_spelling() {
        for text in [
            "1536M",
            "1536m",
            "1536MB",
            "1536 MiB",
            "1536Mi",
            "1.5G",
            "1610612736",
        ] {
            assert_eq!(parse_size(text), Ok(1536 << 20), "{text}");
        }
        for text in ["", "M", "512", "-1G", "1,5G", "2X", "nan", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_duration_is_seconds_and_zero_is_refused() {
        for text in ["90", "90.0", "90s", "1m30s", "1m 30s", "1.5m", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "0s", "-1", "soon", "inf"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}

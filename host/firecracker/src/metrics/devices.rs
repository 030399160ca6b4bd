//! The devices' counts, under the keys that Firecracker has for them.

use std::fmt::Display;

use keiki_vmm::standalone::{self, Count, Meter, Meters};

use super::line::{Line, Times};
use crate::config::Config;

#[derive(Default)]
pub(super) struct Devices {
    meters: Option<Meters>,
    drives: Vec<String>,
    interfaces: Vec<String>,
    pmem: Vec<String>,
}

#[derive(Clone, Copy, Default)]
struct Flow {
    requests: u64,
    bytes: u64,
    failures: u64,
    throttled: u64,
    starved: u64,
    times: Times,
}

/// What was taken from some meters.
#[derive(Clone, Copy, Default)]
struct Reading {
    to_guest: Flow,
    from_guest: Flow,
    other: Flow,
    invalid: u64,
    turns: u64,
    updates: u64,
    config_changes: u64,
    opened: u64,
    closed: u64,
}

impl Flow {
    fn take(flow: &standalone::Flow) -> Self {
        Self {
            requests: flow.requests.take(),
            bytes: flow.bytes.take(),
            failures: flow.failures.take(),
            throttled: flow.throttled.take(),
            starved: flow.starved.take(),
            times: Times([&flow.min_us, &flow.max_us, &flow.sum_us].map(Count::take)),
        }
    }

    fn plus(self, other: Self) -> Self {
        let (Times([min, max, sum]), Times([its_min, its_max, its_sum])) =
            (self.times, other.times);
        let min = [min, its_min]
            .into_iter()
            .filter(|it| *it > 0)
            .min()
            .unwrap_or(0);
        Self {
            requests: self.requests + other.requests,
            bytes: self.bytes + other.bytes,
            failures: self.failures + other.failures,
            throttled: self.throttled + other.throttled,
            starved: self.starved + other.starved,
            times: Times([min, max.max(its_max), sum + its_sum]),
        }
    }
}

impl Reading {
    fn take(meter: &Meter) -> Self {
        Self {
            to_guest: Flow::take(&meter.to_guest),
            from_guest: Flow::take(&meter.from_guest),
            other: Flow::take(&meter.other),
            invalid: meter.invalid.take(),
            turns: meter.turns.take(),
            updates: meter.updates.take(),
            config_changes: meter.config_changes.take(),
            opened: meter.opened.take(),
            closed: meter.closed.take(),
        }
    }

    fn of<'a>(meters: impl IntoIterator<Item = &'a Meter>) -> Self {
        meters
            .into_iter()
            .map(Self::take)
            .fold(Self::default(), Self::plus)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            to_guest: self.to_guest.plus(other.to_guest),
            from_guest: self.from_guest.plus(other.from_guest),
            other: self.other.plus(other.other),
            invalid: self.invalid + other.invalid,
            turns: self.turns + other.turns,
            updates: self.updates + other.updates,
            config_changes: self.config_changes + other.config_changes,
            opened: self.opened + other.opened,
            closed: self.closed + other.closed,
        }
    }
}

impl Devices {
    pub(super) fn new(meters: Meters, config: &Config) -> Self {
        let escaped = |id: &String| {
            let quoted = serde_json::Value::from(id.as_str()).to_string();
            quoted
                .get(1..quoted.len() - 1)
                .unwrap_or_default()
                .to_owned()
        };
        Self {
            meters: Some(meters),
            pmem: config.pmem.iter().map(|it| escaped(&it.id)).collect(),
            drives: config
                .drives
                .iter()
                .map(|it| escaped(&it.drive_id))
                .collect(),
            interfaces: config
                .network_interfaces
                .iter()
                .map(|it| escaped(&it.iface_id))
                .collect(),
        }
    }

    pub(super) fn report(&self, line: &mut Line) {
        let meters = self.meters.as_ref();
        let drives = each(
            line,
            "block",
            self.drives
                .iter()
                .zip(meters.into_iter().flat_map(Meters::drives)),
            block,
        );
        each(
            line,
            "net",
            self.interfaces
                .iter()
                .zip(meters.into_iter().flat_map(Meters::interfaces)),
            net,
        );
        let balloon_reading = Reading::of(meters.and_then(Meters::balloon));
        balloon(line, balloon_reading);
        vsock(line, Reading::of(meters.and_then(Meters::vsock)));
        entropy(line, Reading::of(meters.and_then(Meters::entropy)));
        each(
            line,
            "pmem",
            self.pmem
                .iter()
                .zip(meters.into_iter().flat_map(Meters::pmem)),
            pmem,
        );
        let losses = meters.map(|it| it.console_losses().map(Count::take));
        uart(
            line,
            Reading::of(meters.map(Meters::serial)),
            losses.unwrap_or_default(),
        );
        platform(
            line,
            meters
                .and_then(Meters::platform)
                .map(|it| it.map(Reading::take))
                .unwrap_or_default(),
        );

        let triggers = meters
            .into_iter()
            .flat_map(Meters::virtio)
            .map(|it| it.interrupts.take())
            .sum();
        line.section("interrupts").put("triggers", triggers).put(
            "config_updates",
            drives.plus(balloon_reading).config_changes,
        );
        line.section("memory_hotplug").zeros(
            "activate_fails queue_event_fails queue_event_count plug_count plug_bytes plug_fails plug_agg \
             unplug_count unplug_bytes unplug_fails unplug_discard_fails unplug_agg state_count state_fails \
             state_agg unplug_all_count unplug_all_fails unplug_all_agg",
        );
    }
}

/// A section for each device of a `kind`, and one for their sum, which is returned.
fn each<'a>(
    line: &mut Line,
    kind: &str,
    devices: impl Iterator<Item = (impl Display, &'a Meter)>,
    keys: fn(&mut Line, Reading),
) -> Reading {
    let sum = devices.fold(Reading::default(), |sum, (id, meter)| {
        let reading = Reading::take(meter);
        keys(line.section(format_args!("{kind}_{id}")), reading);
        sum.plus(reading)
    });
    keys(line.section(kind), sum);
    sum
}

fn block(line: &mut Line, it: Reading) {
    for (name, flow) in [("read", it.to_guest), ("write", it.from_guest)] {
        line.put(format_args!("{name}_count"), flow.requests)
            .put(format_args!("{name}_bytes"), flow.bytes)
            .times(format_args!("{name}_agg"), flow.times);
    }
    line.put("flush_count", it.other.requests)
        .put("execute_fails", it.to_guest.plus(it.from_guest).plus(it.other).failures)
        .put("invalid_reqs_count", it.invalid)
        .put("queue_event_count", it.turns)
        .put("update_count", it.config_changes)
        .put("rate_limiter_throttled_events", it.other.throttled)
        .put("io_engine_throttled_events", it.other.starved)
        .zeros("activate_fails cfg_fails no_avail_buffer event_fails rate_limiter_event_count update_fails remaining_reqs_count");
}

fn net(line: &mut Line, it: Reading) {
    for (name, verb, flow) in [("rx", "read", it.to_guest), ("tx", "write", it.from_guest)] {
        line.put(format_args!("{name}_count"), flow.requests)
            .put(format_args!("{name}_packets_count"), flow.requests)
            .put(format_args!("{name}_bytes_count"), flow.bytes)
            .put(format_args!("{name}_fails"), flow.failures)
            .put(format_args!("tap_{verb}_fails"), flow.failures)
            .put(
                format_args!("{name}_rate_limiter_throttled"),
                flow.throttled,
            )
            .put(format_args!("no_{name}_avail_buffer"), flow.starved);
    }
    line.put("tx_malformed_frames", it.invalid)
        .put("tx_queue_event_count", it.turns)
        .times("tap_write_agg", it.from_guest.times)
        .zeros(
            "activate_fails cfg_fails mac_address_updates event_fails rx_queue_event_count \
             rx_event_rate_limiter_count rx_tap_event_count tx_rate_limiter_event_count \
             tx_spoofed_mac_count tx_remaining_reqs_count",
        );
}

fn balloon(line: &mut Line, it: Reading) {
    line.section("balloon")
        .put("inflate_count", it.from_guest.requests)
        .put("deflate_count", it.to_guest.requests)
        .put("stats_updates_count", it.updates)
        .put("free_page_report_count", it.other.requests)
        .put("free_page_report_freed", it.other.bytes)
        .zeros(
            "activate_fails stats_update_fails event_fails free_page_report_fails \
             free_page_hint_count free_page_hint_freed free_page_hint_fails",
        );
}

fn vsock(line: &mut Line, it: Reading) {
    line.section("vsock");
    for (name, flow) in [("rx", it.to_guest), ("tx", it.from_guest)] {
        line.put(format_args!("{name}_packets_count"), flow.requests)
            .put(format_args!("{name}_bytes_count"), flow.bytes);
    }
    line.put("tx_queue_event_count", it.turns).put("conns_added", it.opened).put("conns_removed", it.closed).zeros(
        "activate_fails cfg_fails rx_queue_event_fails tx_queue_event_fails ev_queue_event_fails \
         muxer_event_fails conn_event_fails rx_queue_event_count conns_killed killq_resync \
         tx_flush_fails tx_write_fails rx_read_fails",
    );
}

fn entropy(line: &mut Line, it: Reading) {
    line.section("entropy")
        .put("entropy_event_count", it.to_guest.requests)
        .put("entropy_bytes", it.to_guest.bytes)
        .put("host_rng_fails", it.to_guest.failures)
        .put("entropy_rate_limiter_throttled", it.to_guest.throttled)
        .zeros("activate_fails entropy_event_fails rate_limiter_event_count");
}

fn pmem(line: &mut Line, it: Reading) {
    line.put("queue_event_count", it.other.requests)
        .put("event_fails", it.other.failures)
        .put("rate_limiter_throttled_events", it.other.throttled)
        .zeros("activate_fails cfg_fails rate_limiter_event_count");
}

fn uart(line: &mut Line, it: Reading, [refused, over_limit]: [u64; 2]) {
    line.section("uart")
        .put("read_count", it.to_guest.requests)
        .put("write_count", it.from_guest.requests)
        .put("missed_write_count", refused)
        .put("rate_limiter_dropped_bytes", over_limit)
        .zeros("error_count flush_count missed_read_count");
}

fn platform(line: &mut Line, [keyboard, ports, memory]: [Reading; 3]) {
    line.section("i8042")
        .put("read_count", keyboard.to_guest.requests)
        .put("write_count", keyboard.from_guest.requests)
        .put("reset_count", keyboard.other.requests)
        .zeros("error_count missed_read_count missed_write_count");
    line.section("vcpu").zeros("failures kvmclock_ctrl_fails");
    for (name, flow) in [
        ("exit_io_in", ports.to_guest),
        ("exit_io_out", ports.from_guest),
        ("exit_mmio_read", memory.to_guest),
        ("exit_mmio_write", memory.from_guest),
    ] {
        line.put(name, flow.requests)
            .times(format_args!("{name}_agg"), flow.times);
    }
}

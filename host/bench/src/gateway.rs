//! What `keiki gateway` adds: the same calls to one node, through it and not, in turns.

use crate::Result;
use crate::contenders::service::{Service, create};
use crate::contenders::{DIRECT, Field, KEIKI};
use crate::sample::{Measure, Sample, now};
use crate::service::{cell, first_cell};

const FIRST: Measure = Measure::time("create and first cell, with a gateway");
const FURTHER: Measure = Measure::time("a further cell, with a gateway");

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let service = Service::start(field.settings)?;
    let gateway = service.gateway(field.settings)?;
    let (direct, runs) = (service.server.client()?, field.settings.runs);
    let ways = [(KEIKI, gateway.client()?), (DIRECT, direct.clone())];
    let mut samples = field.rounds(FIRST, runs, |index| {
        let timed = ways.iter().map(|(way, client)| {
            let (began, marks) = first_cell(field, &direct, client)?;
            Ok(Sample::timed(FIRST, way, index, began, &marks))
        });
        timed.collect()
    })?;
    let made = create(&direct, field.settings)?;
    let handles = ways
        .iter()
        .map(|(way, client)| Ok((*way, client.open(made.id())?)));
    let handles = handles.collect::<Result<Vec<_>>>()?;
    samples.extend(field.rounds(FURTHER, runs, |index| {
        let timed = handles.iter().map(|(way, sandbox)| {
            let began = now();
            Ok(Sample::timed(
                FURTHER,
                way,
                index,
                began,
                &[cell(field, sandbox)?],
            ))
        });
        timed.collect()
    })?);
    Ok(samples)
}

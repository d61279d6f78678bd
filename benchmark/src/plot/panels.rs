//! Draws one workload: bars for a single figure, and lines for a sweep.

use super::canvas::{Canvas, INK, RULE, Text};
use super::colour;
use crate::report::{Percentiles, Row, short};
use crate::scenario::Workload;

pub const WIDTH: f64 = 280.0;
/// Below the title and the note.
const TOP: f64 = 44.0;
const BAR_PITCH: f64 = 24.0;
const LINES_HEIGHT: f64 = 130.0;

pub struct Panel {
    pub canvas: Canvas,
    pub height: f64,
}

/// `rows` are one workload's, level by level, with one for each of `servers`.
pub fn draw(workload: Workload, rows: &[&Row], servers: usize) -> Vec<Panel> {
    let speed = |row: &Row| [row.figure.map(|figure| figure.median), None];
    let both = |times: Option<Percentiles>| [times.map(|times| times.p50), times.map(|times| times.p99)];
    let sweep = |title, note, axis, values: &Values| {
        lines(titled(&format!("{workload}: {title}"), note), rows, servers, axis, values)
    };
    let load = |axis| {
        vec![
            sweep("throughput", "output tokens/s of all clients", axis, &speed),
            sweep("first token", "ms; p50 solid, p99 dashed", axis, &|row| both(row.first_token_ms)),
            sweep("token gaps", "ms; p50 solid, p99 dashed", axis, &|row| both(row.gap_ms)),
        ]
    };
    let note = match workload {
        Workload::Context => {
            return vec![sweep("speed", "output tokens/s of one stream", "prompt tokens", &speed)];
        }
        Workload::Concurrency => return load("clients"),
        Workload::Rate => return load("conversations a second"),
        Workload::Solo | Workload::Copy => "output tokens/s of one stream",
        Workload::Prefill => "prompt tokens/s",
        Workload::Crowd => "output tokens/s of 16 clients",
        Workload::Stall => "longest silence, ms; less is better",
        Workload::Shared => "seconds to answer 8 clients; less is better",
        Workload::Picture => "seconds to the first token; less is better",
    };
    vec![bars(titled(&workload.to_string(), note), rows)]
}

fn titled(title: &str, note: &str) -> Canvas {
    let mut canvas = Canvas::default();
    canvas.text((0.0, 14.0), Text::TITLE, title);
    canvas.text((0.0, 30.0), Text::NOTE, note);
    canvas
}

/// A bar is the median of the rounds, and its whisker is their range.
fn bars(mut canvas: Canvas, rows: &[&Row]) -> Panel {
    let most =
        rows.iter().filter_map(|row| row.figure).map(|figure| figure.max).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| value / most * (WIDTH - 100.0);
    for (server, row) in rows.iter().enumerate() {
        let y = TOP + BAR_PITCH * server as f64;
        let Some(figure) = row.figure else {
            canvas.text((0.0, y + 13.0), Text::NOTE, &format!("{}: no figure", row.server));
            continue;
        };
        canvas.rectangle((0.0, y), (x(figure.median).max(1.0), 18.0), colour(server));
        canvas.line(&[(x(figure.min), y + 9.0), (x(figure.max), y + 9.0)], INK, 1.0, false);
        let lead = row.lead.map(|lead| format!(" ({}×)", short(lead))).unwrap_or_default();
        canvas.text((x(figure.max) + 6.0, y + 13.0), Text::LABEL, &(short(figure.median) + &lead));
    }
    Panel { canvas, height: TOP + BAR_PITCH * rows.len() as f64 }
}

/// Gives a row's points on the solid and the dashed line.
type Values<'a> = dyn Fn(&Row) -> [Option<f64>; 2] + 'a;

/// Draws a sweep, with its levels evenly spaced.
fn lines(mut canvas: Canvas, rows: &[&Row], servers: usize, axis: &str, values: &Values) -> Panel {
    let levels: Vec<_> = rows.chunks(servers).collect();
    let most = rows.iter().flat_map(|row| values(row)).flatten().fold(1.0, f64::max);
    let step = tick_step(most);
    let ticks = (most / step).ceil();
    let (left, bottom) = (42.0, TOP + LINES_HEIGHT);
    let x = |level: usize| left + (WIDTH - left) * (level as f64 + 0.5) / levels.len() as f64;
    let y = |value: f64| bottom - LINES_HEIGHT * value / (ticks * step);

    for value in (0..=ticks as u32).map(|tick| f64::from(tick) * step) {
        canvas.line(&[(left, y(value)), (WIDTH, y(value))], RULE, 1.0, false);
        canvas.text((left - 6.0, y(value) + 4.0), Text::RIGHT_NOTE, &value.to_string());
    }
    for (index, level) in levels.iter().enumerate() {
        let label = level[0].scenario.level.unwrap_or_default().to_string();
        canvas.text((x(index), bottom + 15.0), Text::CENTRED_NOTE, &label);
    }
    canvas.text((left.midpoint(WIDTH), bottom + 30.0), Text::CENTRED_NOTE, axis);

    for (server, dashed) in (0..servers).flat_map(|server| [(server, true), (server, false)]) {
        let point =
            |(index, level): (_, &&[&Row])| Some((x(index), y(values(level[server])[usize::from(dashed)]?)));
        let points: Vec<_> = levels.iter().enumerate().filter_map(point).collect();
        canvas.line(&points, colour(server), 2.0, dashed);
        points.iter().for_each(|&point| canvas.dot(point, colour(server), dashed));
    }
    Panel { canvas, height: bottom + 36.0 }
}

/// The distance between ticks: a round whole number that reaches `most` in five steps or fewer.
fn tick_step(most: f64) -> f64 {
    let power = 10_f64.powf((most / 5.0).log10().floor().max(0.0));
    power * [1.0, 2.0, 5.0].into_iter().find(|factor| 5.0 * (factor * power) >= most).unwrap_or(10.0)
}

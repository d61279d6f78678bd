//! Lays a report out as an SVG: a legend, then a grid of panels for cold caches and one for warm.

mod canvas;
mod panels;

use self::canvas::{Canvas, Text};
use self::panels::Panel;
use crate::options::Cache;
use crate::report::Report;

const COLUMNS: usize = 3;
const MARGIN: f64 = 24.0;
const WIDTH: f64 = MARGIN + COLUMNS as f64 * (panels::WIDTH + MARGIN);

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
fn colour(server: usize) -> &'static str {
    const COLOURS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
    COLOURS[server % COLOURS.len()]
}

pub fn render(report: &Report) -> String {
    let mut canvas = Canvas::default();
    let mut y = legend(&mut canvas, report);
    for (cache, heading) in
        [(Cache::Cold, "Cold cache: new prompts"), (Cache::Warm, "Warm cache: the same prompts again")]
    {
        let rows: Vec<_> = report.results.iter().filter(|row| row.cache == cache).collect();
        if rows.is_empty() {
            continue;
        }
        canvas.text((MARGIN, y + 16.0), Text::HEADING, heading);
        y += 30.0;
        let mut lines: Vec<Vec<Panel>> = Vec::new();
        for rows in rows.chunk_by(|one, other| one.scenario.workload == other.scenario.workload) {
            let panels = panels::draw(rows[0].scenario.workload, rows, report.servers.len());
            // A workload's panels stay on one line.
            match lines.last_mut().filter(|line| line.len() + panels.len() <= COLUMNS) {
                Some(line) => line.extend(panels),
                None => lines.push(panels),
            }
        }
        for line in lines {
            for (column, panel) in line.iter().enumerate() {
                canvas.merge((MARGIN + column as f64 * (panels::WIDTH + MARGIN), y), &panel.canvas);
            }
            y += line.iter().map(|panel| panel.height).fold(0.0, f64::max) + MARGIN / 2.0;
        }
    }
    canvas.finish((WIDTH, y + MARGIN / 2.0))
}

/// Returns where the legend ends.
fn legend(canvas: &mut Canvas, report: &Report) -> f64 {
    let (mut x, mut y) = (MARGIN, MARGIN);
    for (index, server) in report.servers.iter().enumerate() {
        let width = 40.0 + 7.0 * server.name.chars().count() as f64;
        if x > MARGIN && x + width > WIDTH {
            (x, y) = (MARGIN, y + 20.0);
        }
        canvas.rectangle((x, y), (12.0, 12.0), colour(index));
        canvas.text((x + 18.0, y + 11.0), Text::LABEL, &server.name);
        x += width;
    }
    let mut note = format!("Rounds: {}. Bars are medians, and whiskers are ranges.", report.settings.rounds);
    if let [_, .., last] = report.servers {
        note += &format!(" In brackets: how many times better than {}.", last.name);
    }
    canvas.text((MARGIN, y + 30.0), Text::NOTE, &note);
    y + 44.0
}

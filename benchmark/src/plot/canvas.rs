//! The few SVG shapes that the plot is drawn with.

pub const INK: &str = "#1f2328";
pub const FAINT: &str = "#656d76";
pub const RULE: &str = "#d8dee4";

pub type Point = (f64, f64);

/// A text's size, weight, colour and anchor.
pub struct Text(u8, &'static str, &'static str, &'static str);

impl Text {
    pub const HEADING: Self = Self(16, "bold", INK, "start");
    pub const TITLE: Self = Self(13, "bold", INK, "start");
    pub const LABEL: Self = Self(12, "normal", INK, "start");
    pub const NOTE: Self = Self(11, "normal", FAINT, "start");
    pub const CENTRED_NOTE: Self = Self(11, "normal", FAINT, "middle");
    pub const RIGHT_NOTE: Self = Self(11, "normal", FAINT, "end");
}

#[derive(Default)]
pub struct Canvas(String);

impl Canvas {
    pub fn text(&mut self, (x, y): Point, style: Text, text: &str) {
        let Text(size, weight, fill, anchor) = style;
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let font =
            format!(r#"font-size="{size}" font-weight="{weight}" fill="{fill}" text-anchor="{anchor}""#);
        self.add(format!(r#"<text x="{x:.1}" y="{y:.1}" {font}>{text}</text>"#));
    }

    pub fn rectangle(&mut self, (x, y): Point, (width, height): Point, fill: &str) {
        self.add(format!(
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{fill}"/>"#
        ));
    }

    pub fn dot(&mut self, (x, y): Point, stroke: &str, hollow: bool) {
        let fill = if hollow { "white" } else { stroke };
        self.add(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{fill}" stroke="{stroke}"/>"#));
    }

    pub fn line(&mut self, points: &[Point], stroke: &str, width: f64, dashed: bool) {
        let points = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ");
        let dashes = if dashed { r#" stroke-dasharray="4 3""# } else { "" };
        self.add(format!(
            r#"<polyline points="{points}" fill="none" stroke="{stroke}" stroke-width="{width}"{dashes}/>"#
        ));
    }

    pub fn merge(&mut self, (x, y): Point, other: &Self) {
        self.add(format!("<g transform=\"translate({x} {y})\">\n{}</g>", other.0));
    }

    /// Adds a white background, so that the plot can also be read on a dark page.
    pub fn finish(self, (width, height): Point) -> String {
        let size = format!(r#"width="{width}" height="{height}""#);
        let root = format!(r#"xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}""#);
        let font = r#"font-family="Helvetica, Arial, sans-serif""#;
        format!("<svg {root} {font}>\n<rect {size} fill=\"white\"/>\n{}</svg>\n", self.0)
    }

    fn add(&mut self, element: String) {
        self.0 += &element;
        self.0.push('\n');
    }
}

//! The headline cases as a bar chart, in SVG.

use crate::cases::Loader;
use crate::driver::Row;

const SHOWN: [&str; 4] = ["f32 .pt", "f32 safetensors", "bf16 to f32", "cold cache"];
const LEFT: f64 = 130.0;
const LONGEST_BAR: f64 = 500.0;
const LINE: usize = 20;

pub fn draw(rows: &[Row]) -> String {
    let rows: Vec<_> = rows
        .iter()
        .filter(|row| SHOWN.contains(&row.case.name))
        .collect();
    let slowest = rows
        .iter()
        .flat_map(|row| &row.measures)
        .map(|pair| pair.1.milliseconds)
        .fold(0.0, f64::max);
    let (mut body, mut y) = (String::new(), 0);
    for row in rows {
        y += LINE + 8;
        body += &format!(
            "<text x='8' y='{y}' font-weight='bold'>{}</text>\n",
            row.case.name
        );
        for (loader, measure) in &row.measures {
            y += LINE;
            let (time, label) = (measure.milliseconds, loader.label());
            let colour = match loader {
                Loader::Floor => "#ccc",
                _ if loader.is_ours() => "#d9480f",
                _ => "#748094",
            };
            let width = LONGEST_BAR * time / slowest;
            body += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{label}</text>",
                LEFT - 8.0
            );
            body += &format!(
                "<rect x='{LEFT}' y='{}' width='{width:.0}' height='14' fill='{colour}'/>",
                y - 12
            );
            body += &format!(
                "<text x='{:.0}' y='{y}'>{time:.0} ms</text>\n",
                LEFT + width + 6.0
            );
        }
    }
    let size = format!("width='710' height='{}'", y + LINE);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='sans-serif' font-size='13'>\n<rect {size} fill='white'/>\n{body}</svg>\n"
    )
}

//! One self-contained page, in which every text is escaped.

use anyhow::Result;

use super::plot::Chart;

const OPENING: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Headspan benchmarks</title>
<style>
body { font: 15px/1.5 sans-serif; color: #222; background: #fff; max-width: 1460px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 1px solid #ccc; margin-top: 2em }
p { max-width: 60em; overflow-wrap: anywhere }
figure { display: inline-block; vertical-align: top; margin: 0 0 1em; width: min(720px, 100%) }
@media (min-width: 1100px) { figure { width: 49.5% } }
svg { width: 100%; height: auto }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; border-bottom: 1px solid #e4e4e4; text-align: left; vertical-align: top }
th { border-bottom-color: #888 }
summary { cursor: pointer; color: #0072b2 }
.warning { background: #fdf0e0; border-left: 4px solid #d55e00; padding: .5em 1em }
</style>
<h1>Headspan benchmarks</h1>
"#;

/// The cells of a table's row, each with its heading.
pub(super) type Cells = Vec<(&'static str, String)>;

pub(super) struct Page {
    pub(super) html: String,
    /// The file name and the text of each plot.
    pub(super) plots: Vec<(String, String)>,
}

impl Page {
    pub(super) fn new() -> Self {
        Self { html: OPENING.into(), plots: Vec::new() }
    }

    /// An element that holds only `text`. The `tag` may have attributes.
    pub(super) fn add(&mut self, tag: &'static str, text: &str) {
        let name = tag.split(' ').next().unwrap_or(tag);
        self.html += &format!("<{tag}>{}</{name}>\n", escaped(text));
    }

    pub(super) fn warn(&mut self, text: &str) {
        self.add("p class=\"warning\"", text);
    }

    /// Leaves out the columns with nothing in them.
    pub(super) fn table(&mut self, rows: impl IntoIterator<Item = Cells>) {
        let rows: Vec<_> = rows.into_iter().collect();
        let Some(first) = rows.first() else { return };
        let is_used = |&column: &usize| rows.iter().any(|row| !row[column].1.is_empty());
        let columns: Vec<_> = (0..first.len()).filter(is_used).collect();
        self.html += "<div class=\"table\"><table><tr>";
        columns.iter().for_each(|&column| self.add("th", first[column].0));
        for row in &rows {
            self.html += "</tr><tr>";
            columns.iter().for_each(|&column| self.add("td", &row[column].1));
        }
        self.html += "</tr></table></div>\n";
    }

    pub(super) fn folded_table(&mut self, summary: &str, rows: impl IntoIterator<Item = Cells>) {
        self.html += "<details>";
        self.add("summary", summary);
        self.table(rows);
        self.html += "</details>\n";
    }

    /// The plot's file is named after the words of `name`.
    pub(super) fn plot(&mut self, name: &str, chart: &impl Chart) -> Result<()> {
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let svg = chart.svg()?;
        self.html += &format!("<figure>{svg}</figure>\n");
        self.plots.push((format!("{}.svg", words.join("-").to_lowercase()), svg));
        Ok(())
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

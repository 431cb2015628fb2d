//! Line and bar charts, as SVG.

mod axis;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub(super) use self::axis::Scale;
use self::axis::Ticks;

const WIDTH: u32 = 720;
const MARGIN: u32 = 12;
const TITLE_HEIGHT: u32 = 30;
const X_AXIS_HEIGHT: u32 = 44;
const LINES_HEIGHT: u32 = 320;
/// Of a bar, and of an entry in a legend.
const LINE_HEIGHT: u32 = 20;
/// No font is at hand to measure text, so this errs on the wide side.
const CHARACTER_WIDTH: u32 = 7;
const FONT: (&str, f64) = ("sans-serif", 15.0);

const GREY: RGBColor = RGBColor(110, 110, 110);
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's colours, which colour-blind readers can tell apart, and then some darker ones.
const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(140, 81, 10),
    RGBColor(94, 60, 153),
    RGBColor(150, 150, 0),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) trait Chart {
    fn svg(&self) -> Result<String>;
}

pub(super) struct Lines {
    pub(super) title: String,
    pub(super) x: (&'static str, Scale),
    pub(super) y: (&'static str, Scale),
    pub(super) series: Vec<Series>,
    /// What a perfect machine would do, as a function of x.
    pub(super) ideal: Option<fn(f64) -> f64>,
}

#[derive(Default)]
pub(super) struct Series {
    pub(super) name: String,
    pub(super) points: Vec<(f64, f64)>,
    /// Points with more ranks than cores, which are drawn hollow and not joined.
    pub(super) oversubscribed: Vec<(f64, f64)>,
    pub(super) fit: Vec<(f64, f64)>,
    pub(super) is_scatter: bool,
}

pub(super) struct Bars {
    pub(super) title: String,
    pub(super) axis: &'static str,
    /// The names of the colours.
    pub(super) parts: Vec<&'static str>,
    /// Each bar's name, and its length in each colour.
    pub(super) bars: Vec<(String, Vec<f64>)>,
    pub(super) ceiling: Option<f64>,
}

/// How a legend shows an entry.
#[derive(Clone, Copy)]
enum Key {
    Dot(RGBColor),
    Hollow,
    Dashed,
    Dotted,
}

impl Chart for Lines {
    fn svg(&self) -> Result<String> {
        let is_drawable = |point: &(f64, f64)| self.x.1.holds(point.0) && self.y.1.holds(point.1);
        let drawable = |points: &[(f64, f64)]| -> Vec<_> {
            points.iter().copied().filter(is_drawable).collect()
        };
        let measured = self.series.iter().flat_map(|it| [&it.points, &it.oversubscribed]);
        let measured: Vec<_> = measured.flat_map(|points| drawable(points)).collect();
        let x = Ticks::around(self.x.1, measured.iter().map(|point| point.0));
        let ideal = self.ideal.iter().flat_map(|ideal| x.ends().map(|x| (x, ideal(x))));
        let ideal: Vec<_> = ideal.collect();
        let y = Ticks::around(self.y.1, measured.iter().chain(&ideal).map(|point| point.1));

        let names = self.series.iter().zip(colours());
        let mut keys: Vec<_> = names.map(|(it, colour)| (Key::Dot(colour), &*it.name)).collect();
        let has = |test: fn(&Series) -> bool| self.series.iter().any(test);
        keys.extend(self.ideal.map(|_| (Key::Dashed, "ideal")));
        keys.extend(has(|it| !it.fit.is_empty()).then_some((Key::Dotted, "fit")));
        let hollow = (Key::Hollow, "oversubscribed");
        keys.extend(has(|it| !it.oversubscribed.is_empty()).then_some(hollow));

        framed(&self.title, LINES_HEIGHT, &keys, |area| {
            let mut chart = ChartBuilder::on(area)
                .margin_right(2 * MARGIN)
                .x_label_area_size(X_AXIS_HEIGHT)
                .y_label_area_size(76)
                .build_cartesian_2d(x.clone(), y.clone())?;
            let mut mesh = chart.configure_mesh();
            mesh.light_line_style(TRANSPARENT).bold_line_style(GRID).label_style(FONT);
            mesh.x_desc(self.x.0).y_desc(self.y.0).draw()?;
            chart.draw_series(DashedLineSeries::new(ideal.clone(), 7, 5, GREY.stroke_width(1)))?;
            for (series, colour) in self.series.iter().zip(colours()) {
                let fit = series.fit.iter().copied().filter(|point| y.covers(point.1));
                chart.draw_series(DashedLineSeries::new(fit, 2, 4, colour.stroke_width(2)))?;
                let points = drawable(&series.points);
                if !series.is_scatter {
                    chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
                }
                chart.draw_series(points.iter().map(|&at| Circle::new(at, 4, colour.filled())))?;
                let hollow = drawable(&series.oversubscribed).into_iter();
                chart.draw_series(hollow.map(|at| Circle::new(at, 4, colour.stroke_width(2))))?;
            }
            Ok(())
        })
    }
}

impl Chart for Bars {
    fn svg(&self) -> Result<String> {
        let lengths = self.bars.iter().map(|(_, parts)| parts.iter().sum());
        let x = Ticks::around(Scale::Linear, lengths.chain(self.ceiling));
        let names: Vec<_> = self.bars.iter().map(|(name, _)| name.clone()).collect();
        let widest = names.iter().map(|name| text_width(name)).max().unwrap_or(0);
        let parts = self.parts.iter().zip(colours());
        let mut keys: Vec<_> = parts.map(|(&name, colour)| (Key::Dot(colour), name)).collect();
        keys.extend(self.ceiling.map(|_| (Key::Dashed, "measured ceiling")));

        let height = LINE_HEIGHT * names.len() as u32 + X_AXIS_HEIGHT;
        framed(&self.title, height, &keys, |area| {
            let mut chart = ChartBuilder::on(area)
                .margin_right(2 * MARGIN)
                .x_label_area_size(X_AXIS_HEIGHT)
                .y_label_area_size(widest.min(WIDTH * 2 / 3) + MARGIN)
                .build_cartesian_2d(x, Ticks::named(&names))?;
            let mut mesh = chart.configure_mesh();
            mesh.light_line_style(TRANSPARENT).bold_line_style(GRID).label_style(FONT);
            mesh.set_all_tick_mark_size(5).disable_y_mesh().x_desc(self.axis).draw()?;
            for (place, (_, parts)) in (0..).map(|index| -f64::from(index)).zip(&self.bars) {
                let mut start = 0.0;
                for (part, colour) in parts.iter().zip(colours()).filter(|(part, _)| **part > 0.0) {
                    let corners = [(start, place - 0.36), (start + part, place + 0.36)];
                    chart.draw_series([Rectangle::new(corners, colour.filled())])?;
                    start += part;
                }
            }
            let ends = [0.5, 0.5 - names.len() as f64];
            let line = self.ceiling.into_iter().flat_map(|x| ends.map(|y| (x, y)));
            chart.draw_series(DashedLineSeries::new(line, 7, 5, GREY.stroke_width(2)))?;
            Ok(())
        })
    }
}

fn colours() -> impl Iterator<Item = RGBColor> {
    COLOURS.into_iter().cycle()
}

fn text_width(text: &str) -> u32 {
    CHARACTER_WIDTH * text.chars().count().min(WIDTH as usize) as u32
}

/// A title, a chart of this `height`, and below it a legend, where that hides no point.
fn framed(
    title: &str,
    height: u32,
    keys: &[(Key, &str)],
    draw: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    let column = keys.iter().map(|(_, name)| text_width(name) + 40).max().unwrap_or(WIDTH);
    let columns = ((WIDTH - 2 * MARGIN) / column).max(1);
    let legend_height = LINE_HEIGHT * (keys.len() as u32).div_ceil(columns);
    let size = (WIDTH, 3 * MARGIN + TITLE_HEIGHT + height + legend_height);
    let left_centre = Pos::new(HPos::Left, VPos::Center);

    let mut svg = String::new();
    {
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        let (top, rest) = whole.margin(MARGIN, 0, MARGIN, 0).split_vertically(TITLE_HEIGHT);
        let bold = TextStyle::from((FONT.0, 17.0, FontStyle::Bold)).pos(left_centre);
        top.draw_text(title, &bold, (0, 8))?;
        let (body, legend) = rest.split_vertically(height);
        draw(&body)?;
        for (index, &(key, name)) in (0..).zip(keys) {
            let x = (index % columns * column) as i32;
            let y = (index / columns * LINE_HEIGHT + MARGIN + LINE_HEIGHT / 2) as i32;
            let line = |dash, gap, width| {
                DashedPathElement::new([(x, y), (x + 20, y)], dash, gap, GREY.stroke_width(width))
            };
            match key {
                Key::Dot(colour) => legend.draw(&Circle::new((x + 10, y), 5, colour.filled())),
                Key::Hollow => legend.draw(&Circle::new((x + 10, y), 4, GREY.stroke_width(2))),
                Key::Dashed => legend.draw(&line(7, 5, 1)),
                Key::Dotted => legend.draw(&line(2, 4, 2)),
            }?;
            legend.draw_text(name, &TextStyle::from(FONT).pos(left_centre), (x + 26, y))?;
        }
        whole.present()?;
    }
    Ok(svg)
}

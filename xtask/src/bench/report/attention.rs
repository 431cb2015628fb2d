//! Strong and weak scaling.

use anyhow::Result;

use super::counted;
use super::scaling::{self, Curve};
use crate::bench::grouping::groups;
use crate::bench::html::Page;
use crate::bench::row::Row;

pub(super) fn section(page: &mut Page, rows: &[&Row]) -> Result<()> {
    let text = format!(
        "One head of width 64 in {}, with its query rows divided. Strong scaling keeps the problem \
         square. Weak scaling gives each core that many queries, and its speed-up is that of the \
         rate. On several ranks the time includes sending the inputs and gathering the result.",
        rows[0].dtype
    );
    page.add("p", &text);
    let curves = scaling::curves(rows);
    for ((case, over), curves) in groups(&curves, |curve| (&curve.last().case, curve.over())) {
        let name = |curve: &Curve| format!("{}²", curve.last().size);
        scaling::plots(page, "attention", &format!("{case} scaling over {over}"), &curves, name)?;
    }
    scaling::amdahl(page, &curves);
    let strong = || rows.iter().copied().filter(|row| row.case == "strong");
    let name = |row: &Row| format!("{}², {}", row.size, counted(row.ranks, "rank"));
    scaling::shares(page, "attention", strong(), name)?;
    scaling::best(page, strong());
    Ok(())
}

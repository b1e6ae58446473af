//! The way of a set from its inputs to checked drafts.

use anyhow::Result;

use super::check::write_until_it_passes;
use super::set::Set;
use super::{sighted, training, tune};
use crate::run::{Check, SampledPlaces, Staging};

/// `check` has run the originals if the job wants that. `second_staging` makes another place for the same files.
pub fn write_drafts<'s>(
    set: &mut Set,
    check: Option<Check>,
    second_staging: &dyn Fn() -> Result<Staging<'s>>,
) -> Result<()> {
    let job = set.job;
    let Some(mut check) = check else {
        set.match_profiles().and_then(|()| set.write_once())?;
        set.members.iter_mut().for_each(|member| member.heed_samples(&SampledPlaces::new()));
        return Ok(());
    };
    check.places = sighted::by_binary(&check.places, set.members.iter().map(|member| member.binary.path));
    if job.profiles.is_empty() && !job.assume_hot && set.taking_part().any(|(_, member)| member.can_move_anything()) {
        training::train(set, &mut check)?;
    }
    set.match_profiles()?;
    if job.checks { write_until_it_passes(set, &mut check) } else { set.write_once() }?;
    if let Some(budget) = job.tune
        && tune::tune(set, &mut check, second_staging()?, budget)?
    {
        write_until_it_passes(set, &mut check)?;
    }
    set.members.iter_mut().for_each(|member| member.heed_samples(&check.places));
    set.summary.add_check(check);
    Ok(())
}
